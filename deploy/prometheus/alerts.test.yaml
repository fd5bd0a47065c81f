# promtool test rules deploy/prometheus/alerts.test.yaml
#
# Each case asks for every alert that fires, so a rule that fires where it should not fails too.
rule_files: [alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a move, an unscraped holder, several routed holders and a second cluster are all healthy
    interval: 1m
    input_series:
      - {series: 'up{job="vipd", instance="a"}', values: 1x20}
      - {series: 'up{job="other", instance="a"}', values: 0x20}
      - {series: 'vipd_holder{group="g", instance="a"}', values: 1x18 0 0}
      - {series: 'vipd_holder{group="g", instance="b"}', values: 0x17 1 1 1}
      - {series: 'vipd_holder{group="g", instance="c", cluster="two"}', values: 1x20}
      - {series: 'vipd_exclusive{group="g", instance="a"}', values: 1x20}
      - {series: 'vipd_exclusive{group="g", instance="b"}', values: 1x20}
      - {series: 'vipd_exclusive{group="g", instance="c", cluster="two"}', values: 1x20}
      - {series: 'vipd_gains_total{group="g", instance="b"}', values: 0x17 1 1 1}
      - {series: 'vipd_holder{group="g", instance="replica"}', values: 0x20}
      - {series: 'vipd_ready{group="g", instance="replica"}', values: 0x20}
      - {series: 'vipd_check_required{group="g", instance="replica"}', values: 1x20}
      - {series: 'vipd_holder{group="g", instance="witness"}', values: 0x20}
      - {series: 'vipd_ready{group="g", instance="witness"}', values: 0x20}
      - {series: 'vipd_witness{group="g", instance="witness"}', values: 1x20}
      - {series: 'vipd_holder{group="unscraped", instance="a"}', values: 0x20}
      - {series: 'vipd_holder_known{group="unscraped", instance="a"}', values: 1x20}
      - {series: 'vipd_holder{group="routed", instance="a"}', values: 1x20}
      - {series: 'vipd_holder{group="routed", instance="b"}', values: 1x20}
      - {series: 'vipd_exclusive{group="routed", instance="a"}', values: 0x20}
      - {series: 'vipd_exclusive{group="routed", instance="b"}', values: 0x20}
      - {series: 'vipd_bgp_announced{group="routed", instance="a", peer="r"}', values: 1x20}
      - {series: 'vipd_bgp_announced{group="routed", instance="b", peer="r"}', values: 0x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}

  - name: faults of the election
    interval: 1m
    input_series:
      - {series: 'up{job="kube-system/vipd", instance="c"}', values: 0x20}
      - {series: 'vipd_reload_failed{instance="a"}', values: 1x20}
      - {series: 'vipd_holder_known{group="vacant", instance="a"}', values: 0x20}
      - {series: 'vipd_holder{group="split", instance="a"}', values: 1x20}
      - {series: 'vipd_holder{group="split", instance="b"}', values: 1x20}
      - {series: 'vipd_exclusive{group="split", instance="a"}', values: 1x20}
      - {series: 'vipd_exclusive{group="split", instance="b"}', values: 1x20}
      - {series: 'vipd_holder{group="sick", instance="a"}', values: 1x20}
      - {series: 'vipd_holder{group="sick", instance="b"}', values: 0x20}
      - {series: 'vipd_ready{group="sick", instance="a"}', values: 0x20}
      - {series: 'vipd_ready{group="sick", instance="b"}', values: 0x20}
      - {series: 'vipd_gains_total{group="g", instance="a"}', values: 0+1x20}
      - {series: 'vipd_conflicts_total{group="g", instance="a"}', values: 0x15 1x4}
      - {series: 'vipd_restores_total{group="g", instance="a"}', values: 0+1x20}
      - {series: 'vipd_problems{group="g", instance="a"}', values: 1x20}
      - {series: 'vipd_store_up{group="g", instance="a"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="VipdDown"}', value: 1}
          - {labels: '{alertname="VipdReloadFailed"}', value: 1}
          - {labels: '{alertname="VipdNoHolder", group="vacant"}', value: 1}
          - {labels: '{alertname="VipdSeveralHolders", group="split"}', value: 1}
          - {labels: '{alertname="VipdHolderNotReady", group="sick"}', value: 1}
          - {labels: '{alertname="VipdNodeNotReady", group="sick"}', value: 1}
          - {labels: '{alertname="VipdFlapping", group="g"}', value: 1}
          - {labels: '{alertname="VipdAddressConflict", group="g"}', value: 1}
          - {labels: '{alertname="VipdAddressRemoved", group="g"}', value: 1}
          - {labels: '{alertname="VipdProblem", group="g"}', value: 1}
          - {labels: '{alertname="VipdStoreDown", group="g"}', value: 1}

  - name: faults of BGP
    interval: 1m
    input_series:
      - {series: 'vipd_bgp_session_up{group="g", instance="a", peer="down"}', values: 0x20}
      - {series: 'vipd_bgp_session_up{group="g", instance="a", peer="slow"}', values: 1x20}
      - {series: 'vipd_bfd_up{group="g", instance="a", peer="down"}', values: 0x20}
      - {series: 'vipd_bfd_up{group="g", instance="a", peer="slow"}', values: 0x20}
      - {series: 'vipd_bgp_announced{group="g", instance="a", peer="down"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, peer) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="VipdBgpSessionDown", peer="down"}', value: 1}
          - {labels: '{alertname="VipdBfdDown", peer="slow"}', value: 1}
          - {labels: '{alertname="VipdBgpNotAnnounced"}', value: 1}

  - name: faults of the local proxy
    interval: 1m
    input_series:
      - {series: 'vipd_local_proxy_listening{instance="well"}', values: 1x20}
      - {series: 'vipd_local_proxy_ready_servers{instance="well"}', values: 3x20}
      - {series: 'vipd_local_proxy_listening{instance="deaf"}', values: 0x20}
      - {series: 'vipd_local_proxy_ready_servers{instance="deaf"}', values: 3x20}
      - {series: 'vipd_local_proxy_listening{instance="alone"}', values: 1x20}
      - {series: 'vipd_local_proxy_ready_servers{instance="alone"}', values: 0x20}
      - {series: 'vipd_local_proxy_discovering{instance="alone"}', values: 0x20}
      - {series: 'vipd_local_proxy_rejected_total{instance="busy"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="VipdLocalProxyDown", instance="deaf"}', value: 1}
          - {labels: '{alertname="VipdLocalProxyDown", instance="alone"}', value: 1}
          - {labels: '{alertname="VipdLocalProxyBlind", instance="alone"}', value: 1}
          - {labels: '{alertname="VipdLocalProxyFull", instance="busy"}', value: 1}

  - name: faults of the balancer and of OpenStack
    interval: 1m
    input_series:
      - {series: 'vipd_balancer_rejected_total{group="well"}', values: 7x40}
      - {series: 'vipd_balancer_failed_total{group="well"}', values: 7x40}
      - {series: 'vipd_balancer_rejected_total{group="g"}', values: 0x40}
      - {series: 'vipd_balancer_failed_total{group="g"}', values: 0+1x40}
      - {series: 'vipd_openstack_up{group="g"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="VipdBalancerFailing", group="g"}', value: 1}
          - {labels: '{alertname="VipdOpenStackDown", group="g"}', value: 1}

  - name: faults of DHCP and of tunnels
    interval: 1m
    input_series:
      - {series: 'vipd_dhcp_lease_seconds{group="joining", instance="a"}', values: 600x20}
      - {series: 'vipd_dhcp_lease_seconds{group="joining", instance="b"}', values: 0x20}
      - {series: 'vipd_dhcp_failing{group="joining", instance="a"}', values: 0x20}
      - {series: 'vipd_dhcp_failing{group="renewing", instance="a"}', values: 1x20}
      - {series: 'vipd_dhcp_lease_seconds{group="expired", instance="a"}', values: 0x20}
      - {series: 'vipd_wireguard_problems{instance="a"}', values: 1x20}
      - {series: 'vipd_wireguard_problems{instance="b"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="VipdDhcpNoLease", group="expired"}', value: 1}
          - {labels: '{alertname="VipdDhcpFailing", group="renewing"}', value: 1}
          - {labels: '{alertname="VipdWireGuardProblem"}', value: 1}

  - name: faults of the Services
    interval: 1m
    input_series:
      - {series: 'vipd_services_api_up{instance="a"}', values: 0x20}
      - {series: 'vipd_services_unserved{instance="a", reason="NoNode"}', values: 2x20}
      - {series: 'vipd_services_unserved{instance="b", reason="NoNode"}', values: 2x20}
      - {series: 'vipd_services_problems{instance="a"}', values: 1x20}
      - {series: 'vipd_services_bgp_session_up{instance="a", peer="r"}', values: 0x20}
      - {series: 'vipd_services_pool_size{instance="a", pool="full"}', values: 20x20}
      - {series: 'vipd_services_pool_used{instance="a", pool="full"}', values: 19x20}
      - {series: 'vipd_services_pool_size{instance="a", pool="roomy"}', values: 20x20}
      - {series: 'vipd_services_pool_used{instance="a", pool="roomy"}', values: 18x20}
    promql_expr_test:
      - expr: count by (alertname, pool) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="VipdServicesApiDown"}', value: 1}
          - {labels: '{alertname="VipdServiceNotServed"}', value: 1}
          - {labels: '{alertname="VipdServicesProblem"}', value: 1}
          - {labels: '{alertname="VipdServicesBgpSessionDown"}', value: 1}
          - {labels: '{alertname="VipdPoolNearlyFull", pool="full"}', value: 1}

  - name: keys that differ for longer than a Secret takes to reach every node
    interval: 1m
    input_series:
      - {series: 'vipd_key_mismatch{instance="a"}', values: 1x10}
      - {series: 'vipd_key_mismatch{instance="b"}', values: 0x7 1 1 1}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="VipdKeyMismatch", instance="a"}', value: 1}
