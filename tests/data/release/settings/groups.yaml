# Entries inherit the top of the file, and an empty value cancels what they inherit.
peers: [192.0.2.11, 192.0.2.12, 192.0.2.13]
key-file: key
check: tcp://127.0.0.1:443
services: yes
pool:
  - 192.0.2.64/27
  - team-a: [192.0.2.96-192.0.2.99]
groups:
  - name: web
    vip: [192.0.2.100/24, 2001:db8::64]
    priority: 150
  - name: db
    vip: 192.0.2.101
    check: exec:pg_isready -q
    require: quorum
  - vip: 192.0.2.102
    check:
