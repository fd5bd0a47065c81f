services: true
pool: [192.0.2.64/27, team-a=192.0.2.96-192.0.2.99]
services-class: [vipd]
services-namespace: team-a
services-interface: eth1
services-reserved: [192.0.2.70]
services-need-endpoints: true
services-on-excluded-nodes: true
services-port-filter: true
services-status: true
services-lease: default/services
services-realm: one
announce-rate: 10
kube-vip-services-lease: [kube-system/plndr-svcs-lock]
kube-vip-service-election: annotated
kube-vip-host-annotation: true
