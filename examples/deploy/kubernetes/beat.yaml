# Two beats, of which one sends. They keep their state on the server, so they need no volume.
# Checked against the Kubernetes schemas; not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: celery-beat
spec:
  replicas: 2
  selector:
    matchLabels:
      app: celery-beat
  template:
    metadata:
      labels:
        app: celery-beat
    spec:
      # On different nodes where that is possible, so that the loss of one leaves a beat.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: celery-beat
      containers:
        - name: beat
          image: kubemq-celery-example
          command: [celery, -A, tasks, beat, -S, kubemq, --loglevel=info]
          env:
            - name: KUBEMQ_URL
              value: kubemq://kubemq-next-grpc.kubemq.svc.cluster.local:50000
          resources:
            requests:
              cpu: 50m
              memory: 96Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
