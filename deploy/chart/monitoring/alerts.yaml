# A rule file for Prometheus, which the chart wraps in a PrometheusRule. See docs/how-to/monitoring.md.
# It expects each agent's target to have the labels job="cleat" and node. Prometheus then renames the agent's own
# label job to exported_job. Every rule keeps the label cluster, for a server that has several clusters' series.
groups:
  - name: cleat
    rules:
      - alert: CleatAgentDown
        expr: max by (cluster, node) (up{job="cleat"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot reach Cleat's agent.
          description: The agent on {{ $labels.node }} does not answer. If it is down, new pods may not start there, and its routes and policies go stale.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatagentdown

      - alert: CleatMetricsMissing
        expr: absent(up{job="cleat"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no Cleat agent.
          description: No target has the job cleat, so none of Cleat's other alerts can fire.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatmetricsmissing

      - alert: CleatNodeNotReady
        expr: max by (cluster, node) (cleat_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A node cannot serve pods.
          description: The agent on {{ $labels.node }} runs, but lacks routes, rules or files that pods need.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatnodenotready

      # Comparing with the time of the scrape keeps the alert independent of the interval between scrapes.
      - alert: CleatAPIContactLost
        expr: min by (cluster, node) (timestamp(cleat_api_last_contact_timestamp_seconds) - cleat_api_last_contact_timestamp_seconds) > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: An agent has lost the API server.
          description: The agent on {{ $labels.node }} does not see changes to nodes, pods and policies.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatapicontactlost

      # Every node refuses the same peer, so this is one alert for the cluster.
      - alert: CleatPeersRefused
        expr: max by (cluster) (cleat_peers{state="refused"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some nodes get no pod traffic.
          description: Agents send nothing to up to {{ $value }} of the other nodes.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatpeersrefused

      # A rollout to one node at a time takes hours in a large cluster.
      - alert: CleatBackendChangeStalled
        expr: sum by (cluster) (cleat_backend_changing) > 0 and changes((sum by (cluster) (cleat_backend_changing))[30m:1m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A change of back end does not end.
          description: Two back ends still run on {{ $value }} of the nodes.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatbackendchangestalled

      # The label state changes as a session retries, and all nodes may have lost the same peer.
      - alert: CleatBGPSessionDown
        expr: count by (cluster, peer) (max by (cluster, node, peer) (cleat_bgp_session_up) == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A BGP session is down.
          description: The session with {{ $labels.peer }} is down on {{ $value }} of the nodes.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatbgpsessiondown

      - alert: CleatJobFailing
        expr: sum by (cluster, node, exported_job) (increase(cleat_sync_failures_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One of an agent's jobs keeps failing.
          description: The job {{ $labels.exported_job }} keeps failing on {{ $labels.node }}.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatjobfailing

      - alert: CleatRepairsRepeating
        expr: sum by (cluster, node, part) (increase(cleat_repairs_total[15m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Another program keeps undoing Cleat's work.
          description: The agent on {{ $labels.node }} has been repairing the part {{ $labels.part }} for an hour.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatrepairsrepeating

      # A kubelet tries again within a minute or so. A failure that its retry cures does not last for this long.
      - alert: CleatCallsFailing
        expr: sum by (cluster, node, verb, cause) (increase(cleat_cni_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods cannot get or give up their network.
          description: "{{ $labels.verb }} keeps failing on {{ $labels.node }}, with the cause {{ $labels.cause }}."
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatcallsfailing

      - alert: CleatCallsSlow
        expr: histogram_quantile(0.9, sum by (cluster, node, verb, plugin, le) (rate(cleat_cni_duration_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods wait for their network.
          description: On {{ $labels.node }}, more than a tenth of the plugin {{ $labels.plugin }}'s calls of {{ $labels.verb }} take over 5 seconds.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatcallsslow

      # A range of a few addresses is usually meant to be full.
      - alert: CleatRangeNearlyFull
        expr: min by (cluster, node, network, range) (cleat_free_addresses / (cleat_addresses >= 10)) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node is running out of addresses.
          description: On {{ $labels.node }}, the network {{ $labels.network }} has {{ $value | humanizePercentage }} of {{ $labels.range }} free.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatrangenearlyfull

      # Up to three nodes report each pool.
      - alert: CleatPoolNearlyFull
        expr: min by (cluster, pool, range) (cleat_pool_free_addresses / (cleat_pool_addresses >= 10)) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A cluster-wide pool is running out of addresses.
          description: The IPPool {{ $labels.pool }} has {{ $value | humanizePercentage }} of {{ $labels.range }} free.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatpoolnearlyfull

      - alert: CleatConntrackNearlyFull
        expr: max by (cluster, node) (cleat_conntrack_entries / (cleat_conntrack_entries_limit > 0)) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node's conntrack table is nearly full.
          description: The table on {{ $labels.node }} is {{ $value | humanizePercentage }} full. At its limit, the kernel drops new connections.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatconntracknearlyfull

      - alert: CleatAttachmentsBroken
        expr: max by (cluster, node) (cleat_attachments{state="broken"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running pods have lost an interface.
          description: On {{ $labels.node }}, something has deleted the link of {{ $value }} of the attachments.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatattachmentsbroken

      - alert: CleatDomainNamesOverloaded
        expr: sum by (cluster, node) (increase(cleat_policy_dns_overflows_total[5m]) + increase(cleat_policy_dns_evictions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Policies with domain names may deny what they should allow.
          description: The agent on {{ $labels.node }} keeps dropping DNS packets, or evicting addresses that are in use.
          runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatdomainnamesoverloaded
