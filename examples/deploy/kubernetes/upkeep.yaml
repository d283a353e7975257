# What keeps running while the workers are scaled to zero: the upkeep, and the metrics that KEDA
# scales on. Checked against the Kubernetes schemas; not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: celery-upkeep
spec:
  replicas: 1
  selector:
    matchLabels:
      app: celery-upkeep
  template:
    metadata:
      labels:
        app: celery-upkeep
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9809"
    spec:
      securityContext:
        runAsNonRoot: true
      containers:
        # Moves scheduled tasks, returns those of dead workers, and renews old ones.
        - name: upkeep
          image: kubemq-celery-example
          command: [celery, -A, tasks, kubemq, upkeep]
          env: &env
            - name: KUBEMQ_URL
              value: kubemq://kubemq-next-grpc.kubemq.svc.cluster.local:50000
          resources: &resources
            requests:
              cpu: 50m
              memory: 96Mi
            limits:
              memory: 256Mi
        - name: metrics
          image: kubemq-celery-example
          command: [celery, -A, tasks, kubemq, metrics, --host, 0.0.0.0]
          env: *env
          resources: *resources
          ports:
            - name: metrics
              containerPort: 9809
