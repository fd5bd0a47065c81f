vip: [203.0.113.1]
lease: default/web
elect: true
bgp-as: 65000
bgp-peer: [192.0.2.1:65000, 192.0.2.2:65001+port=1179]
bgp-router-id: 192.0.2.11
bgp-source: [192.0.2.11]
bgp-interface: eth1
bgp-next-hop: [192.0.2.11]
bgp-multihop: true
bgp-password-file: key
bgp-hold-time: 30s
bgp-graceful-restart: 2m
bgp-community: [65000:100, no-export]
bgp-local-preference: 200
bgp-med: 5
bgp-prepend: 2
bfd: true
bfd-interval: 300ms
bfd-multiplier: 5
