# docs/kubernetes.md has an example for each part of this file.

image:
  # Required. No image is published, so build the repository's Dockerfile and push the result.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets that log in to the image's registry.
  pullSecrets: []

# 1 runs a single broker. A replicated cluster needs at least as many brokers as replicas.
brokers: 3
# The number of copies of each shard in a cluster. It cannot be changed after the installation.
replicas: 3

# The Secret with the keys admin-password, peer-secret (for a cluster) and token-key (for auth.tokens). The chart does
# not generate it, because a tool that renders the chart again would replace it. The default is the StatefulSet's name.
secret: ""

auth:
  # Without authentication, whoever reaches a pod may do anything.
  enabled: true
  # The first one is created as a user, with admin-password, if the broker has no users yet.
  superUsers: [admin]
  # Also accepts tokens that are signed with token-key.
  tokens: false

tls:
  # A Secret with the keys tls.crt and tls.key. Naming one turns TLS on, and closes the plaintext ports.
  secret: ""
  # Whether that Secret also has ca.crt, for the commands in the pods and for Prometheus. Without it, they trust the
  # system's certificate authorities.
  hasCA: true
  # Keeps the plaintext ports open inside the Kubernetes cluster, while clients move to TLS.
  keepPlaintext: false
  # A Secret whose ca.crt signs the certificates with which clients may log in.
  clientCASecret: ""

# Gives each broker a Service of its own, and a listener called "external", for clients outside the Kubernetes cluster.
external:
  enabled: false
  # LoadBalancer or NodePort.
  type: LoadBalancer
  # With LoadBalancer, a broker is at POD.HOST. With NodePort, every broker is at HOST, which must lead to the nodes.
  host: ""
  # Any of kafka, pulsar and amqp.
  protocols: [kafka, pulsar]
  # With NodePort, broker N gets each of these ports plus N. They must be multiples of 10.
  firstNodePorts: {kafka: 30090, pulsar: 30650, amqp: 30670}
  # With LoadBalancer, the networks that may connect. The default is all.
  sourceRanges: []
  annotations: {}
  # Allows outside access without TLS, which sends passwords and messages in the clear.
  allowPlaintext: false

# A ServiceMonitor for the Prometheus Operator.
serviceMonitor:
  enabled: false
  # A Secret with the keys username and password, of one of auth.superUsers. It is required with auth.enabled.
  secret: ""
  interval: 30s
  # The labels by which your Prometheus selects its monitors.
  labels: {}

# The broker's other settings, by their keys in docs/configuration.md, such as `retention_time: 3d`.
settings: {}

storage:
  size: 100Gi
  # The default is the Kubernetes cluster's default class. A replicated cluster is fastest on local disks.
  className: ""

# The broker takes its number of cores and its memory budget from the limits.
resources:
  limits: {cpu: 2, memory: 4Gi}

# Lets two brokers of a cluster run on one node. Losing that node can then stop the cluster, so use this only for trials.
allowSharedNodes: false
# How long a broker may take to recover its logs and to find the other founders.
startupTimeoutSeconds: 900
# Most runtimes' default profiles refuse io_uring. The broker then uses epoll.
seccompProfile: {type: RuntimeDefault}
clusterDomain: cluster.local

# These are passed to the pods as they are.
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
podAnnotations: {}
podLabels: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
