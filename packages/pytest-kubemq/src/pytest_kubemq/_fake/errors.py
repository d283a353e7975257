"""The server's error texts, exactly as it sends them, odd spaces included."""


class Refusal(Exception):
    """A request that the server turns down. The argument is the text that the client gets."""


NO_CLIENT_ID = "Error 101: invalid clientID value, cannot be empty"
NO_CHANNEL = "Error 102: invalid channel value, cannot be empty"
WILDCARD = "Error 107: invalid channel value, no wildcards are allowed"
WHITESPACE = "Error 108: invalid channel value, no white spaces are allowed"
EMPTY_MESSAGE = "Error 110: invalid message, cannot be empty"
NO_START = "Error 111: invalid subscription type, cannot be undefined or 0"
START_SEQUENCE = (
    "Error 112: invalid subscription type start at sequence value, cannot by 0 or negative"
)
START_TIME = "Error 113: invalid subscription type start at time value, cannot by 0 or negative"
START_DELTA = (
    "Error 114: invalid subscription type start at time delta value, cannot by 0 or negative"
)
START_WITHOUT_STORE = (
    "Error 118: event store parameters were set but subscribe type is not event store"
)
TRAILING_DOT = "Error 119: invalid channel value, cannot end with `.`"
QUEUE_NAME = (
    "Error 120: invalid queue name value, cannot be empty, "
    "contains wildcards ,white spaces and end with dot"
)
CANNOT_SUBSCRIBE = "Error 121: cannot subscribe to a queue"
MAX_MESSAGES = (
    "Error 122: max messages should be between 1 and max message setting in kubemq config  "
)
SEND_FAILED = "Error 130: error during send message to queue"
EXPIRATION = (
    "Error 133: invalid expiration seconds, exceed max expiration seconds setting in kubemq config"
)
RECEIVE_COUNT = (
    "Error 134: invalid max received count, "
    "cannot be negative or exceed max receive count setting in kubemq config"
)
DELAY = "Error 135: invalid delay seconds, exceed max delay seconds setting in kubemq config"
WAIT_TIMEOUT = (
    "Error 136: invalid wait timeout, "
    "value cannot be negative or exceed max wait timeout seconds setting in kubemq config"
)
SUBSCRIBE_TYPE = "Error 207: invalid subscribe type"
REQUEST_TIMEOUT = "Error 301: timeout for request message"
SHUTTING_DOWN = "Error 409: server is in shutdown mode"
BAD_TOKEN = "Error 421: authentication verification failed, missing or wrong token"

LISTING_NOT_READY = "cluster snapshot not ready yet"

EMPTY_BATCH = "empty messages batch"
EMPTY_UPSTREAM = "no messages to send"

NO_TRANSACTION = "transaction is completed or transaction id not found"
UNKNOWN_REQUEST = "request unknown"
CLOSED = "cannot {} messages with closed response "
CLOSED_OFFSETS = "cannot get active offsets with closed response "
EMPTY_RANGE = "cannot {} empty list of of offsets"
BAD_SEQUENCE = "invalid {} sequence id {}"
NO_DESTINATION = "cannot requeue messages with empty channel destination "
REQUEUE_FAILED = "re-queue message with seq {} failed, {}"

BAD_PUBLISH = "stan: invalid publish request"
BAD_SUBJECT = "nats: invalid subject"
BAD_STORE_SUBJECT = "stan: invalid subject"
BAD_DURABLE_NAME = (
    "stan: durable name of a durable queue subscriber can't contain the character ':'"
)
BROKEN_CONNECTION = "nats: connection closed"
CANNOT_MAKE_FOLDER = "mkdir store/{}: {}"
TOO_MANY_CHANNELS = "too many channels"
TOO_MANY_SUBSCRIPTIONS = "too many subscriptions per channel"
CLIENT_ID_IN_USE = "stan: clientID already registered"
BAD_CLIENT_ID = "stan: invalid clientID: only alphanumeric and `-` or `_` characters allowed"
