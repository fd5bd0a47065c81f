vips: [192.0.2.101, 2001:db8::64]
controlPlane: true
balance: true
lease: default/web
interface: eth1
localProxy:
  address: 127.0.0.1:7445
  seeds: [api.example]
  cache: /var/lib/proxy
services:
  enabled: true
  pools: [192.0.2.64/27]
  classes: [vipd]
  lease: default/services
extraArgs: [--metrics-address=:2112]
keySecret: vipd-key
openstack:
  enabled: true
  secret: cloud
  key: clouds.yaml
  caKey: cacert
  cloud: lab
image:
  repository: registry.example/vipd
  tag: "1"
  pullPolicy: Never
imagePullSecrets: [{name: registry}]
resources:
  limits: {memory: 64Mi}
nodeSelector: {edge: "true"}
tolerations: [{key: edge, operator: Exists}]
podAnnotations: {prometheus.io/scrape: "true"}
extraVolumes: [{name: more, configMap: {name: more}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
