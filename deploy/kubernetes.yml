# A replicated cluster of three brokers, each on a node of its own. From the repository's root:
#
#   docker build -t REGISTRY/geminga . && docker push REGISTRY/geminga
#   kubectl create secret generic geminga --from-literal=peer-secret="$(openssl rand -hex 32)" \
#     --from-literal=token-key="$(openssl rand -hex 32)"
#   sed 's|image: geminga$|image: REGISTRY/geminga|' deploy/kubernetes.yml | kubectl apply -f -
#   kubectl rollout status statefulset/geminga
#   TOKEN=$(kubectl exec geminga-0 -- geminga tokens create --secret-key /etc/geminga/token-key --subject admin)
#   kubectl exec geminga-0 -- geminga cluster status --token "$TOKEN"
#
# The secret is not in this file, so that no two clusters share one. Clients in the Kubernetes cluster start at the
# service `geminga`, and log in with a token.
#
# To add brokers, raise `replicas` and leave --peers as it is. Before you lower `replicas`, run
# `geminga cluster remove` for the broker of the last pod, and wait until `geminga cluster status` no longer lists that
# broker. Afterwards, delete the pod's volume claim.

# Gives each broker a stable name. No broker is ready until the cluster has formed, so the names must resolve before that.
apiVersion: v1
kind: Service
metadata:
  name: geminga-brokers
  labels: {app.kubernetes.io/name: geminga}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: geminga}
  ports:
    - {name: peer, port: 6660}
---
# A client's first connection goes to any ready broker, which sends the client on to the leaders.
apiVersion: v1
kind: Service
metadata:
  name: geminga
  labels: {app.kubernetes.io/name: geminga}
spec:
  selector: {app.kubernetes.io/name: geminga}
  ports:
    - {name: native, port: 6640}
    - {name: pulsar, port: 6650}
    - {name: kafka, port: 9092}
    - {name: amqp, port: 5672}
    - {name: http, port: 8080}
---
# A broker is ready once its replicas have caught up, so draining nodes never takes a shard's majority.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: geminga
  labels: {app.kubernetes.io/name: geminga}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: geminga}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: geminga
  labels: {app.kubernetes.io/name: geminga}
spec:
  serviceName: geminga-brokers
  replicas: 3
  # The founders must start together. An update still restarts one broker at a time.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: 5
  selector:
    matchLabels: {app.kubernetes.io/name: geminga}
  template:
    metadata:
      labels: {app.kubernetes.io/name: geminga}
    spec:
      # The service `geminga` would otherwise set GEMINGA_PORT to a URL, and the broker reads that variable.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # On SIGTERM, a broker hands its shards over before it exits.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        # Most runtimes' default profiles refuse io_uring. The broker then uses epoll.
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: geminga}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: geminga}
      containers:
        - name: geminga
          image: geminga
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DOMAIN
              value: geminga-brokers.$(NAMESPACE).svc
          args:
            - serve
            - --peers=geminga-0.$(DOMAIN):6660,geminga-1.$(DOMAIN):6660,geminga-2.$(DOMAIN):6660
            - --advertise=$(POD).$(DOMAIN)
            - --peer-secret=/etc/geminga/peer-secret
            - --auth-secret-key=/etc/geminga/token-key
            - --super-users=admin
            # The root of a new volume may hold lost+found, and belongs to root.
            - --data-dir=/var/lib/geminga/data
          ports:
            - {name: native, containerPort: 6640}
            - {name: pulsar, containerPort: 6650}
            - {name: kafka, containerPort: 9092}
            - {name: amqp, containerPort: 5672}
            - {name: http, containerPort: 8080}
            - {name: peer, containerPort: 6660}
          # The broker takes its number of cores and its memory budget from these limits.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          # It allows 15 minutes for recovering the logs and waiting for the other founders.
          startupProbe:
            httpGet: {path: /admin/v2/brokers/health, port: http}
            periodSeconds: 2
            failureThreshold: 450
          readinessProbe:
            httpGet: {path: /admin/v2/brokers/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /admin/v2/brokers/health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/geminga}
            - {name: secrets, mountPath: /etc/geminga, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: geminga
            # This is 0440 in octal.
            defaultMode: 288
  # The brokers replicate, so a class of local disks is the best choice.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
