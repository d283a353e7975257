# Scales the workers on their backlog. Checked against KEDA's schema; not run on a cluster.
#
# It needs KEDA, and a Prometheus that scrapes upkeep.yaml's pod.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: celery-worker
spec:
  scaleTargetRef:
    name: celery-worker
  # Safe only because upkeep.yaml goes on running.
  minReplicaCount: 0
  maxReplicaCount: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc.cluster.local:9090
        # Held tasks count too, or a worker that has reserved the last ones would be stopped.
        query: >-
          max(kubemq_celery_tasks_waiting{queue="celery"})
          + max(kubemq_celery_tasks_held{queue="celery"} or vector(0))
        # Tasks for each replica.
        threshold: "20"
        # If the metrics are missing, leave the workers as they are.
        ignoreNullValues: "false"
