apiVersion: v2
name: geminga
description: A durable message broker for Kafka, Pulsar and RabbitMQ clients, alone or as a replicated cluster
type: application
version: 0.1.0
appVersion: "0.1.0"
# Node ports need the label apps.kubernetes.io/pod-index.
kubeVersion: ">=1.28.0-0"
