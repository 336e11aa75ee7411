# Alert rules for Prometheus, for a job called "geminga".
groups:
  - name: geminga
    rules:
      - alert: GemingaDown
        expr: up{job="geminga"} == 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}"
          description: "See `systemctl status geminga` and its log, then run `geminga doctor`."
      - alert: GemingaDiskFull
        expr: geminga_disk_full == 1
        labels: { severity: page }
        annotations:
          summary: "Shard {{ $labels.shard }} refuses producers for want of space"
          description: "`geminga du` names what keeps the space. Nothing has been lost."
      - alert: GemingaDiskFilling
        expr: geminga_disk_free_bytes / geminga_disk_size_bytes < 0.25 and predict_linear(geminga_disk_free_bytes[1h], 6 * 3600) < 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The disk of pool {{ $labels.pool }} will be full within six hours"
          description: "`geminga du` names what keeps the space."
      - alert: GemingaDataDamaged
        expr: increase(geminga_checksum_failures_total{source="disk"}[15m]) > 0
        labels: { severity: page }
        annotations:
          summary: "Stored data has failed its checksum"
          description: "The log names the file. Check the disk. A replicated cluster rebuilds the replica by itself. Otherwise, stop the broker and run `geminga verify`."
      - alert: GemingaArrivalsDamaged
        expr: increase(geminga_checksum_failures_total{source="network"}[15m]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "Batches arrive damaged, and are refused"
          description: "Look at the clients' machines and the network."
      - alert: GemingaDiskStuck
        expr: geminga_sync_waiting_seconds > 5
        labels: { severity: page }
        annotations:
          summary: "A write of shard {{ $labels.shard }} has not come back"
          description: "Look for errors of the disk in `dmesg`."
      - alert: GemingaSyncsSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(geminga_sync_latency_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "One sync in a hundred takes over 100 ms"
          description: "`geminga doctor` measures the disk."
      - alert: GemingaShardsUnserved
        expr: geminga_unserved_shards > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} shards have no broker, as this one sees it"
          description: "`geminga cluster status` names them, and the brokers' logs say why."
      - alert: GemingaEtcdAlarm
        expr: geminga_etcd_alarm == 1
        labels: { severity: page }
        annotations:
          summary: "etcd has an alarm and refuses writes, so nothing can be stored"
          description: "`etcdctl alarm list` names it. For NOSPACE, compact and defragment etcd, and disarm the alarm."
      - alert: GemingaObjectStoreUnavailable
        expr: geminga_object_store_unavailable > 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} cannot use its object store"
          description: "The log says why. Messages that are only in the store cannot be read, and none has been lost."
      - alert: GemingaObjectDeletesFail
        expr: increase(geminga_object_store_failures_total[10m]) > 0 and on (instance) min_over_time(geminga_object_store_pending_deletes[10m]) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Dead objects are not deleted, since {{ $labels.operation }} requests fail"
          description: "The log says why. The broker needs s3:DeleteObject and s3:ListBucket."
      - alert: GemingaTierUploadsFail
        expr: increase(geminga_tier_upload_failures_total[5m]) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Old files stay on the disk of {{ $labels.instance }}"
          description: "The log says why. The broker needs s3:PutObject."
      - alert: GemingaTierUnadopted
        expr: geminga_tier_unadopted == 1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The data directory of {{ $labels.instance }} has been copied or moved, and uploads and deletes no object"
          description: "If the original is no longer used, stop the broker and run `geminga adopt`."
      - alert: GemingaReplicationLags
        expr: geminga_replication_backlog_age_seconds > 300
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Cluster {{ $labels.cluster }} is over 5 minutes behind on {{ $labels.namespace }}"
          description: "`geminga subscriptions why TOPIC geminga.replication.{{ $labels.cluster }}` says why."
      - alert: GemingaCoreSaturated
        expr: rate(geminga_core_busy_seconds_total[5m]) > 0.9
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Core {{ $labels.core }} is over 90% busy"
          description: "`geminga top` shows the busiest topics, and `geminga rebalance` moves them."
      - alert: GemingaCoreStalls
        expr: rate(geminga_core_stalls_total[5m]) > 1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Core {{ $labels.core }} stalls more than once a second"
          description: "Give it a CPU of its own. `geminga doctor` shows a CPU quota."
      - alert: GemingaBacklogOld
        expr: geminga_namespace_backlog_age_seconds > 3600
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.namespace }} has an unacked message that is over an hour old"
          description: "`geminga top --sort age` finds the topic, and `geminga subscriptions why` the cause."
      - alert: GemingaTransactionBlocks
        expr: geminga_blocking_transaction_age_seconds > 900
        for: 1m
        labels: { severity: ticket }
        annotations:
          summary: "Transaction {{ $labels.transaction }} has held the readers of {{ $labels.topic }} back for over 15 minutes"
          description: "`geminga transactions list {{ $labels.topic }}` names its owner, and `geminga transactions abort` ends it."
      - alert: GemingaBacklogNearQuota
        expr: geminga_namespace_backlog_quota_ratio > 0.8
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "A backlog in {{ $labels.namespace }} is at over 80% of its quota"
          description: "`geminga top --sort quota` finds the topic, and `geminga subscriptions why` the cause."
      - alert: GemingaQuotaNearlyUsed
        expr: geminga_quota_used / geminga_quota_limit > 0.9
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "The {{ $labels.level }} {{ $labels.name }} has used over 90% of {{ $labels.limit }}"
          description: "`describe` shows it, and `update` raises it."
      - alert: GemingaSendsRefused
        expr: increase(geminga_namespace_quota_refusals_total[5m]) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Sends to {{ $labels.namespace }} are refused at a quota"
          description: "The producer's error names the limit and the way out."
      - alert: GemingaThrottled
        expr: rate(geminga_namespace_throttled_batches_total[5m]) > 0
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.namespace }} has been held to a publish rate for half an hour"
          description: "`geminga namespaces describe` shows the limit."
      - alert: GemingaMessagesDropped
        expr: increase(geminga_namespace_dropped_messages_total[15m]) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.namespace }} drops messages unread ({{ $labels.reason }})"
          description: "Speed its consumers up, or change the policy."
      - alert: GemingaConnectionsNearLimit
        expr: sum by (instance) (geminga_connections) / sum by (instance) (geminga_connections_limit) > 0.9
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "Over 90% of the connections are in use"
          description: "Raise the open-file limit."
      - alert: GemingaCertificateExpiring
        expr: geminga_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "The certificate in {{ $labels.file }} expires within two weeks"
          description: "Replace the file. No restart is needed."
  # Every broker of a replicated cluster reports on the whole cluster, so these rules combine the brokers of a job.
  # A broker that is cut off sees no leader and no replica in sync, which is why some rules take the minimum.
  # If one job has several clusters, add the label that tells them apart to each `by (job)`.
  - name: geminga-replicated
    rules:
      - alert: GemingaGroupsLeaderless
        expr: min by (job) (geminga_cluster_groups_leaderless) > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} shards, counting the catalog, have no leader"
          description: "`geminga cluster status` shows which brokers are down. Start them. Run `geminga cluster recover --lost` only if a majority is lost for good."
      - alert: GemingaGroupsUnderReplicated
        expr: min by (job) (geminga_cluster_groups_under_replicated) > 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} shards, counting the catalog, have too few replicas in sync"
          description: "`geminga cluster status` lists the replicas. Do not restart another broker until they are in sync."
      - alert: GemingaBrokersDown
        expr: min by (job) (geminga_cluster_brokers_down) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} brokers of the cluster are down"
          description: "`geminga cluster status` names them. Start each broker, or replace it and run `geminga cluster remove`."
      - alert: GemingaReplicasDamaged
        expr: max by (job) (geminga_cluster_replicas{state="damaged"}) > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} replicas are damaged, and have not been replaced"
          description: "`geminga cluster status` names the broker, and its log names the file. The rebuild waits until the shard's other replicas can supply the data."
      - alert: GemingaReplicasFull
        expr: max by (job) (geminga_cluster_replicas{state="full"}) > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} replicas take no messages, because a disk is full"
          description: "`geminga cluster status` names the broker. Add disk space, or shorten the retention."
      - alert: GemingaReplicasRebuilding
        expr: max by (job) (geminga_cluster_replicas{state="rebuilding"}) > 0
        for: 1h
        labels: { severity: ticket }
        annotations:
          summary: "The cluster has been rebuilding or moving replicas for an hour"
          description: "This is normal for large shards. `--rebuild-rate` limits the speed, and must exceed the rate at which a broker is sent messages."
      - alert: GemingaReplicasLag
        expr: min by (job) (geminga_cluster_replicas{state="lagging"}) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} replicas are over a second behind their leaders"
          description: "`geminga cluster status` names the broker. Look at that broker's disk, network and load."
      - alert: GemingaElectionsFrequent
        expr: count by (job) (changes((max by (job, shard) (geminga_shard_term))[30m:30s]) > 10) > 0
        labels: { severity: ticket }
        annotations:
          summary: "{{ $value }} shards have had over ten elections in half an hour"
          description: "A broker that is silent for half a second loses its leads. Look for stalled cores, slow syncs and packet loss."
