# Alert rules for vipd. docs/reference/troubleshooting.md says what to do about each.
#
# They expect the scrape job's name to contain "vipd". If one Prometheus watches several clusters, give each a `cluster`
# label.
groups:
  - name: vipd
    rules:
      - alert: VipdDown
        expr: up{job=~".*vipd.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "vipd on {{ $labels.instance }} does not answer. Its node may be unable to take a VIP."

      - alert: VipdReloadFailed
        expr: vipd_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "vipd on {{ $labels.instance }} could not apply its settings, and may not start again. See `vipd status`."

      - alert: VipdKeyMismatch
        expr: vipd_key_mismatch == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and another node have different keys. `vipd status` there names that node."

      - alert: VipdNoHolder
        # A holder that cannot be scraped is still known to its standbys.
        expr: max by (cluster, group) (vipd_holder_known) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No node holds {{ $labels.group }}. `vipd status` says what each waits for."

      - alert: VipdSeveralHolders
        expr: sum by (cluster, group) (vipd_holder and vipd_exclusive == 1) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes hold {{ $labels.group }}. They cannot hear each other."

      - alert: VipdHolderNotReady
        expr: vipd_holder == 1 and vipd_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $labels.group }} though its check fails, as no node is better."

      - alert: VipdNodeNotReady
        # A witness is never ready, and with --check-required neither is a database's replica.
        expr: vipd_ready == 0 and vipd_holder == 0 unless vipd_witness == 1 unless vipd_check_required == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready to take {{ $labels.group }}."

      - alert: VipdFlapping
        expr: sum by (cluster, group) (increase(vipd_gains_total[15m])) > 6
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} has moved more than six times in 15 minutes."

      - alert: VipdAddressConflict
        expr: increase(vipd_conflicts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Another host answers for {{ $labels.group }}. Run `vipd doctor` on {{ $labels.instance }}."

      - alert: VipdAddressRemoved
        expr: increase(vipd_restores_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps removing {{ $labels.group }} from its link."

      - alert: VipdProblem
        expr: vipd_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "vipd has a problem with {{ $labels.group }}. Run `vipd doctor` on {{ $labels.instance }}."

      - alert: VipdStoreDown
        expr: vipd_store_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the Lease or etcd for {{ $labels.group }}."

      - alert: VipdBgpSessionDown
        expr: vipd_bgp_session_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no BGP session with {{ $labels.peer }}."

      - alert: VipdBgpNotAnnounced
        expr: sum by (cluster, group) (vipd_bgp_announced) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No router has a route to {{ $labels.group }}."

      - alert: VipdBfdDown
        expr: vipd_bfd_up == 0 and vipd_bgp_session_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "BFD between {{ $labels.instance }} and {{ $labels.peer }} is down, so a failover will be slow."

  - name: vipd-local-proxy
    rules:
      - alert: VipdLocalProxyDown
        expr: vipd_local_proxy_listening * vipd_local_proxy_ready_servers == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.instance }} cannot reach a ready API server through the local proxy."

      - alert: VipdLocalProxyBlind
        expr: vipd_local_proxy_discovering == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The local proxy on {{ $labels.instance }} will not learn of new API servers."

      - alert: VipdLocalProxyFull
        expr: increase(vipd_local_proxy_rejected_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The local proxy on {{ $labels.instance }} has too many connections, and resets new ones."

  - name: vipd-balancer
    rules:
      - alert: VipdBalancerFailing
        expr: increase(vipd_balancer_rejected_total[10m]) + increase(vipd_balancer_failed_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has too many connections to {{ $labels.group }}, or no server for them."

  - name: vipd-openstack
    rules:
      - alert: VipdOpenStackDown
        expr: vipd_openstack_up == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot check or repair the address pair for {{ $labels.group }}."

  - name: vipd-dhcp
    rules:
      # A group with no lease does not run, so VipdNoHolder does not see it.
      - alert: VipdDhcpNoLease
        expr: max by (cluster, group, family) (vipd_dhcp_lease_seconds) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node has a DHCP lease in {{ $labels.family }} for {{ $labels.group }}."

      - alert: VipdDhcpFailing
        expr: vipd_dhcp_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot get or renew the DHCP lease of {{ $labels.group }}."

  - name: vipd-wireguard
    rules:
      - alert: VipdWireGuardProblem
        expr: vipd_wireguard_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "vipd has a problem with a tunnel. Run `vipd doctor` on {{ $labels.instance }}."

  - name: vipd-services
    rules:
      - alert: VipdServicesApiDown
        expr: vipd_services_api_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow the Services. It goes on with what it last saw."

      - alert: VipdServiceNotServed
        expr: max by (cluster, reason) (vipd_services_unserved) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} Services are not served, for the reason {{ $labels.reason }}. `vipd status` lists them."

      - alert: VipdServicesProblem
        expr: vipd_services_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "vipd has a problem with the Services. Run `vipd doctor` on {{ $labels.instance }}."

      - alert: VipdServicesBgpSessionDown
        expr: vipd_services_bgp_session_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot announce Services to {{ $labels.peer }}."

      - alert: VipdPoolNearlyFull
        expr: max by (cluster, pool) (vipd_services_pool_used / vipd_services_pool_size) > 0.9
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the pool {{ $labels.pool }} is in use."
