# Workers for the quick start. Checked against the Kubernetes schemas; not run on a cluster.
#
# It needs a KubeMQ server at KUBEMQ_URL. The community image refuses to start inside Kubernetes,
# so use a licensed server, or a community one outside the cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: celery-worker
spec:
  # No `replicas`: autoscaling.yaml sets it.
  selector:
    matchLabels:
      app: celery-worker
  template:
    metadata:
      labels:
        app: celery-worker
    spec:
      # Longer than your longest task, which a worker finishes after SIGTERM.
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          # Built from ../Dockerfile. Push it to your registry and name it here.
          image: kubemq-celery-example
          env:
            - name: KUBEMQ_URL
              # The service after `helm install kubemq-next kubemq-next/kubemq-next -n kubemq`.
              value: kubemq://kubemq-next-grpc.kubemq.svc.cluster.local:50000
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
          # Holds up a rollout whose pods cannot use the server.
          readinessProbe:
            exec:
              command: [celery, -A, tasks, kubemq, doctor]
            periodSeconds: 30
            timeoutSeconds: 20
          # Restarts a worker that has stopped answering. The ping goes through the server, so the
          # five minutes of failures are there to outlast a server's restart.
          livenessProbe:
            exec:
              command: [sh, -c, 'celery -A tasks inspect ping --timeout 10 -d "celery@$HOSTNAME"']
            initialDelaySeconds: 30
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
