# The names of kube-vip's settings at commit bee5cfe, just after v1.2.3.

# The flags of cmd/kube-vip.go that take no value.
switches: [
  --allowInterfaceNotUp, --arp, --wireguard, --table, --preserveVipOnLeadershipLoss, --loseLeadership,
  --enableLoadBalancer, --ddns, --leaderElection, --bgp, --bgpAttachIPToInterface, --multihop, --zebra,
  --cleanRoutingTable, --controlplane, --autodetectcp, --services, --servicesElection, --lbClassOnly,
  --lbClassNameLegacyHandling, --onlyAllowTrafficServicePorts, --enableNodeLabeling, --disableServiceUpdates,
  --enableEndpoints, --loInterfaceGlobalScope, --egressWithNftables, --perServiceElectionOnDemand
  ]
# Those that add to a list each time they are given.
lists: [
  --bgppeers, --etcdEndpoints
  ]
# Its other flags.
values: [
  --interface, --serviceInterface, --vip, --vipSubnet, --nodeName, --address, --port, --loseLeadershiptTimeoutSeconds,
  --lbPort, --lbForwardingMethod, --mirrorDestInterface, --leaderElectionType, --leaseName, --leaseDuration,
  --leaseRenewDuration, --leaseRetry, --bgpRouterID, --sourceIF, --sourceIP, --localAS, --bgpHoldTimer,
  --bgpKeepAliveInterval, --peerAddress, --peerAS, --peerPass, --annotations, --zebraUrl, --zebraVersion,
  --zebraSoftwareName, --controlPlaneHealthCheckAddress, --controlPlaneHealthCheckPeriodSeconds,
  --controlPlaneHealthCheckTimeoutSeconds, --controlPlaneHealthCheckFailureThreshold, --controlPlaneHealthCheckCAPath,
  --namespace, --log, --tableID, --tableType, --routingProtocol, --lbClassName, --servicesLeaseName, --dnsMode,
  --dhcpMode, --dhcpBackoffAttempts, --healthCheckPort, --debounceTime, --prometheusHTTPServer, --etcdCACert,
  --etcdCert, --etcdKey, --k8sConfigPath, --config-file, --instanceName, -n
  ]
# From pkg/kubevip/config_envvar.go.
variables: [
  vip_arp, vip_arpRate, vip_preserve_on_leadership_loss, vip_leaderelection, vip_leasename, vip_leaseduration,
  vip_renewdeadline, vip_retryperiod, vip_leaseannotations, vip_loglevel, instance_name, vip_interface,
  vip_loseleadership, vip_loseleadership_timeout_seconds, vip_interfaceloglobal, vip_servicesinterface,
  vip_allow_interface_not_up, vip_subnet, egress_podcidr, egress_servicecidr, egress_withnftables,
  per_service_election_on_demand, egress_enableinternalsnat, vip_address, address, port, annotation, vip_ddns,
  vip_nodename, vip_singlenode, vip_startleader, bgp_enable, bgp_attach_ip_to_interface, bgp_routerid,
  bgp_routerinterface, bgp_as, bgp_peeraddress, bgp_peers, bgp_peeras, bgp_peerpass, bgp_multihop, bgp_sourceif,
  bgp_sourceip, bgp_hold_time, bgp_keepalive_interval, control_plane_health_check_address,
  control_plane_health_check_period_seconds, control_plane_health_check_timeout_seconds,
  control_plane_health_check_failure_threshold, control_plane_health_check_ca_path, zebra_enable, zebra_url,
  zebra_version, zebra_software_name, mpbgp_nexthop, mpbgp_ipv4, mpbgp_ipv6, vip_wireguard, vip_routingtable,
  vip_routingtableid, vip_routingtabletype, vip_routingprotocol, vip_cleanroutingtable, vip_skipdad, cp_namespace,
  cp_enable, cp_detect, kubernetes_addr, svc_enable, svc_namespace, svc_election, svc_leasename, lb_class_only,
  lb_class_name, lb_class_legacy_handling, lb_enable, lb_port, lb_fwdmethod, enable_service_security,
  enable_node_labeling, prometheus_server, vip_configmap, k8s_config_file, dns_mode, dhcp_mode, dhcp_backoff_attempts,
  disable_service_updates, enable_endpoints, mirror_dest_interface, iptables_backend, backend_health_check_interval,
  health_check_port, enable_upnp, egress_clean, config_file, debounce_time, INSTANCE_NAME, EGRESS_CLEAN
  ]
# The keys that mergeConfigValues takes from a file while the flags have their defaults.
file_keys: [
  logging, interface, servicesInterface, vip, vipSubnet, address, nodeName, enableARP, enableBGP,
  bgpAttachIPToInterface, enableWireguard, enableRoutingTable, enableControlPlane, detectControlPlane, enableServices,
  enableServicesElection, enableNodeLabeling, enableLoadBalancer, ddns, singleNode, startAsLeader,
  preserveVipOnLeadershipLoss, serviceNamespace, bgpConfig.routerID, bgpConfig.sourceIF, bgpConfig.sourceIP,
  bgpConfig.peers, leaseAnnotations, controlPlaneHealthCheck.address, controlPlaneHealthCheck.caPath,
  dhcpBackoffAttempts, healthCheckPort, instanceName, egressPodCidr, egressServiceCidr, mirrorDestInterface,
  iptablesBackend, backendHealthCheckInterval, annotations, debounceTime
  ]
# From pkg/kubevip/annotations.go, each after kube-vip.io/.
annotations: [
  hwaddr, requestedIP, vipHost, egress, egress-internal, egress-ipv6, egress-destination-ports, egress-source-ports,
  egress-allowed-networks, egress-denied-networks, egress-no-internal-traffic, egress-detect-api-server,
  active-endpoint, active-endpoint-ipv6, egress-nftables-table, flush-conntrack, loadbalancerIPs, ignore,
  loadbalancerHostname, serviceInterface, serviceVLAN, ignore-service-security, forwardUPNP, upnp-lease-duration,
  rp_filter, leaseName, forcePerServiceElection, allow-reconcile-without-endpoints, ddns, macvlanName, dhcp-broadcast
  ]
