"""Events that tell other processes of a new state. They may be lost."""
