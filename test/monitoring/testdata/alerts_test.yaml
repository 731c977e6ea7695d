# For `promtool test rules`. Series have one sample a minute. In each case, the node "well" comes close and must not fire.
rule_files: [../../../deploy/chart/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: CleatAgentDown
    interval: 1m
    input_series:
      - {series: 'up{job="cleat", node="ill"}', values: 0x6 1x2}
      - {series: 'up{job="cleat", node="well"}', values: 0x2 1 0x5}
      - {series: 'up{job="other", node="well"}', values: 0x9}
    alert_rule_test:
      - {alertname: CleatAgentDown, eval_time: 4m}
      - alertname: CleatAgentDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill}
            exp_annotations:
              summary: Prometheus cannot reach Cleat's agent.
              description: The agent on ill does not answer. If it is down, new pods may not start there, and its routes and policies go stale.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatagentdown
      - {alertname: CleatAgentDown, eval_time: 8m}

  - name: CleatMetricsMissing
    interval: 1m
    input_series:
      - {series: 'up{job="cleat", node="ill"}', values: 1x4 stale}
      - {series: 'up{job="other", node="well"}', values: 1x25}
    alert_rule_test:
      - {alertname: CleatMetricsMissing, eval_time: 19m}
      - alertname: CleatMetricsMissing
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: cleat}
            exp_annotations:
              summary: Prometheus knows of no Cleat agent.
              description: No target has the job cleat, so none of Cleat's other alerts can fire.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatmetricsmissing

  - name: CleatNodeNotReady
    interval: 1m
    input_series:
      - {series: 'cleat_ready{node="ill", pod="old"}', values: 0x2 stale}
      - {series: 'cleat_ready{node="ill", pod="new"}', values: _x3 0x3}
      - {series: 'cleat_ready{node="well"}', values: 0x3 1x3}
    alert_rule_test:
      - {alertname: CleatNodeNotReady, eval_time: 4m}
      - alertname: CleatNodeNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: ill}
            exp_annotations:
              summary: A node cannot serve pods.
              description: The agent on ill runs, but lacks routes, rules or files that pods need.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatnodenotready

  - name: CleatAPIContactLost
    interval: 1m
    input_series:
      - {series: 'cleat_api_last_contact_timestamp_seconds{node="ill"}', values: 0 60x7 540}
      - {series: 'cleat_api_last_contact_timestamp_seconds{node="well"}', values: 0 0+60x9}
    alert_rule_test:
      - {alertname: CleatAPIContactLost, eval_time: 6m}
      - alertname: CleatAPIContactLost
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill}
            exp_annotations:
              summary: An agent has lost the API server.
              description: The agent on ill does not see changes to nodes, pods and policies.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatapicontactlost
      - {alertname: CleatAPIContactLost, eval_time: 9m}

  - name: CleatPeersRefused
    interval: 1m
    input_series:
      - {series: 'cleat_peers{node="ill", state="refused"}', values: 2x11 0}
      - {series: 'cleat_peers{node="also", state="refused"}', values: 1x11 0}
      - {series: 'cleat_peers{node="well", state="routed"}', values: 9x12}
    alert_rule_test:
      - {alertname: CleatPeersRefused, eval_time: 9m}
      - alertname: CleatPeersRefused
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some nodes get no pod traffic.
              description: Agents send nothing to up to 2 of the other nodes.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatpeersrefused
      - {alertname: CleatPeersRefused, eval_time: 12m}

  - name: CleatBackendChangeStalled
    interval: 1m
    input_series:
      - {series: 'cleat_backend_changing{node="first"}', values: 1x90 0}
      - {series: 'cleat_backend_changing{node="second"}', values: 0x19 1x70 0}
    alert_rule_test:
      - {alertname: CleatBackendChangeStalled, eval_time: 70m}
      - alertname: CleatBackendChangeStalled
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A change of back end does not end.
              description: Two back ends still run on 2 of the nodes.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatbackendchangestalled
      - {alertname: CleatBackendChangeStalled, eval_time: 92m}

  - name: CleatBGPSessionDown
    interval: 1m
    input_series:
      - {series: 'cleat_bgp_session_up{node="ill", peer="192.0.2.1", state="active"}', values: 0x2 stale}
      - {series: 'cleat_bgp_session_up{node="ill", peer="192.0.2.1", state="connect"}', values: _x3 0x3}
      - {series: 'cleat_bgp_session_up{node="also", peer="192.0.2.1", state="idle"}', values: 0x6}
      - {series: 'cleat_bgp_session_up{node="well", peer="192.0.2.1", state="established"}', values: 1x6}
      - {series: 'cleat_bgp_session_up{node="ill", peer="192.0.2.2", state="established"}', values: 1x6}
    alert_rule_test:
      - {alertname: CleatBGPSessionDown, eval_time: 4m}
      - alertname: CleatBGPSessionDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, peer: 192.0.2.1}
            exp_annotations:
              summary: A BGP session is down.
              description: The session with 192.0.2.1 is down on 2 of the nodes.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatbgpsessiondown

  - name: CleatJobFailing
    interval: 1m
    input_series:
      - {series: 'cleat_sync_failures_total{job="cleat", node="ill", exported_job="routes"}', values: 0+12x20}
      - {series: 'cleat_sync_failures_total{job="cleat", node="well", exported_job="routes"}', values: 0+12x5 60x15}
    alert_rule_test:
      - {alertname: CleatJobFailing, eval_time: 15m}
      - alertname: CleatJobFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill, exported_job: routes}
            exp_annotations:
              summary: One of an agent's jobs keeps failing.
              description: The job routes keeps failing on ill.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatjobfailing

  - name: CleatRepairsRepeating
    interval: 1m
    input_series:
      - {series: 'cleat_repairs_total{node="ill", part="firewall"}', values: 0x9 1x9 2x9 3x9 4x9 5x9 6x9 7x9}
      - {series: 'cleat_repairs_total{node="well", part="firewall"}', values: 0x9 50x39 90x29}
    alert_rule_test:
      - {alertname: CleatRepairsRepeating, eval_time: 60m}
      - alertname: CleatRepairsRepeating
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill, part: firewall}
            exp_annotations:
              summary: Another program keeps undoing Cleat's work.
              description: The agent on ill has been repairing the part firewall for an hour.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatrepairsrepeating

  - name: CleatCallsFailing
    interval: 1m
    input_series:
      - {series: 'cleat_cni_failures_total{node="ill", verb="ADD", cause="no_address"}', values: 0+4x12 48x8}
      - {series: 'cleat_cni_failures_total{node="ill", verb="ADD", cause="other"}', values: 0x20}
      - {series: 'cleat_cni_failures_total{node="well", verb="ADD", cause="agent"}', values: 0 30x19}
    alert_rule_test:
      - {alertname: CleatCallsFailing, eval_time: 10m}
      - alertname: CleatCallsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill, verb: ADD, cause: no_address}
            exp_annotations:
              summary: Pods cannot get or give up their network.
              description: ADD keeps failing on ill, with the cause no_address.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatcallsfailing
      - {alertname: CleatCallsFailing, eval_time: 20m}

  - name: CleatCallsSlow
    interval: 1m
    input_series:
      - {series: 'cleat_cni_duration_seconds_bucket{node="ill", verb="ADD", plugin="cleat", le="5"}', values: 0+85x17}
      - {series: 'cleat_cni_duration_seconds_bucket{node="ill", verb="ADD", plugin="cleat", le="15"}', values: 0+100x17}
      - {series: 'cleat_cni_duration_seconds_bucket{node="ill", verb="ADD", plugin="cleat", le="+Inf"}', values: 0+100x17}
      - {series: 'cleat_cni_duration_seconds_bucket{node="well", verb="ADD", plugin="cleat", le="5"}', values: 0+95x17}
      - {series: 'cleat_cni_duration_seconds_bucket{node="well", verb="ADD", plugin="cleat", le="15"}', values: 0+100x17}
      - {series: 'cleat_cni_duration_seconds_bucket{node="well", verb="ADD", plugin="cleat", le="+Inf"}', values: 0+100x17}
    alert_rule_test:
      - {alertname: CleatCallsSlow, eval_time: 15m}
      - alertname: CleatCallsSlow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill, verb: ADD, plugin: cleat}
            exp_annotations:
              summary: Pods wait for their network.
              description: On ill, more than a tenth of the plugin cleat's calls of ADD take over 5 seconds.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatcallsslow

  - name: CleatRangeNearlyFull
    interval: 1m
    input_series:
      - {series: 'cleat_addresses{node="ill", network="pods", range="a"}', values: 200x16}
      - {series: 'cleat_free_addresses{node="ill", network="pods", range="a"}', values: 10x16}
      - {series: 'cleat_addresses{node="well", network="pods", range="b"}', values: 200x16}
      - {series: 'cleat_free_addresses{node="well", network="pods", range="b"}', values: 20x16}
      - {series: 'cleat_addresses{node="well", network="pods", range="tiny"}', values: 1x16}
      - {series: 'cleat_free_addresses{node="well", network="pods", range="tiny"}', values: 0x16}
    alert_rule_test:
      - {alertname: CleatRangeNearlyFull, eval_time: 14m}
      - alertname: CleatRangeNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill, network: pods, range: a}
            exp_annotations:
              summary: A node is running out of addresses.
              description: On ill, the network pods has 5% of a free.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatrangenearlyfull

  - name: CleatPoolNearlyFull
    interval: 1m
    input_series:
      - {series: 'cleat_pool_addresses{node="first", pool="p", range="a"}', values: 200x16}
      - {series: 'cleat_pool_free_addresses{node="first", pool="p", range="a"}', values: 10x16}
      - {series: 'cleat_pool_addresses{node="second", pool="p", range="a"}', values: 200x16}
      - {series: 'cleat_pool_free_addresses{node="second", pool="p", range="a"}', values: 11x16}
      - {series: 'cleat_pool_addresses{node="first", pool="p", range="b"}', values: 200x16}
      - {series: 'cleat_pool_free_addresses{node="first", pool="p", range="b"}', values: 20x16}
      - {series: 'cleat_pool_addresses{node="first", pool="p", range="tiny"}', values: 1x16}
      - {series: 'cleat_pool_free_addresses{node="first", pool="p", range="tiny"}', values: 0x16}
    alert_rule_test:
      - {alertname: CleatPoolNearlyFull, eval_time: 14m}
      - alertname: CleatPoolNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p, range: a}
            exp_annotations:
              summary: A cluster-wide pool is running out of addresses.
              description: The IPPool p has 5% of a free.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatpoolnearlyfull

  - name: CleatConntrackNearlyFull
    interval: 1m
    input_series:
      - {series: 'cleat_conntrack_entries{node="ill"}', values: 900x6}
      - {series: 'cleat_conntrack_entries_limit{node="ill"}', values: 1000x6}
      - {series: 'cleat_conntrack_entries{node="well"}', values: 800x6}
      - {series: 'cleat_conntrack_entries_limit{node="well"}', values: 1000x6}
      - {series: 'cleat_conntrack_entries{node="unlimited"}', values: 900x6}
      - {series: 'cleat_conntrack_entries_limit{node="unlimited"}', values: 0x6}
    alert_rule_test:
      - {alertname: CleatConntrackNearlyFull, eval_time: 4m}
      - alertname: CleatConntrackNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill}
            exp_annotations:
              summary: A node's conntrack table is nearly full.
              description: The table on ill is 90% full. At its limit, the kernel drops new connections.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatconntracknearlyfull

  - name: CleatAttachmentsBroken
    interval: 1m
    input_series:
      - {series: 'cleat_attachments{node="ill", state="broken"}', values: 2x16}
      - {series: 'cleat_attachments{node="well", state="broken"}', values: 1x5 0x10}
      - {series: 'cleat_attachments{node="well", state="alive"}', values: 30x16}
    alert_rule_test:
      - {alertname: CleatAttachmentsBroken, eval_time: 14m}
      - alertname: CleatAttachmentsBroken
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill}
            exp_annotations:
              summary: Running pods have lost an interface.
              description: On ill, something has deleted the link of 2 of the attachments.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatattachmentsbroken

  - name: CleatDomainNamesOverloaded
    interval: 1m
    input_series:
      - {series: 'cleat_policy_dns_overflows_total{node="ill"}', values: 0+1x8 8x9}
      - {series: 'cleat_policy_dns_evictions_total{node="ill"}', values: 0x8 1+1x9}
      - {series: 'cleat_policy_dns_overflows_total{node="well"}', values: 0 900x17}
      - {series: 'cleat_policy_dns_evictions_total{node="well"}', values: 7x18}
    alert_rule_test:
      - {alertname: CleatDomainNamesOverloaded, eval_time: 15m}
      - alertname: CleatDomainNamesOverloaded
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, node: ill}
            exp_annotations:
              summary: Policies with domain names may deny what they should allow.
              description: The agent on ill keeps dropping DNS packets, or evicting addresses that are in use.
              runbook_url: https://github.com/cleatnet/cleat/blob/main/docs/how-to/troubleshooting.md#cleatdomainnamesoverloaded
