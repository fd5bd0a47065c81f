vip: [192.0.2.100, 2001:db8::64]
dns-family: dual
interface: eth1
name: web
ignore-mac: [02:00:00:00:00:01]
priority: 150
preempt-after: 30s
heartbeat: 50ms
peers: [192.0.2.11, 192.0.2.12, 192.0.2.13]
require: quorum
check: https://127.0.0.1:8443/healthz
check-interval: 3s
check-timeout: 1s
check-ca-file: ca.crt
on-change: logger changed
on-change-timeout: 20s
openstack: true
openstack-credentials: clouds.yaml
openstack-cloud: lab
openstack-ca-file: ca.crt
openstack-floating-ip: public
openstack-security-group: nodes
openstack-interval: 1m
node-name: one
peer-port: 7500
key-file: [key]
metrics-address: 127.0.0.1:2112
health-address: 127.0.0.1:8080
log-format: json
log-level: debug
