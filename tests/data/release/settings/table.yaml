vip: [203.0.113.1]
route-table: 198
route-protocol: 200
route-type: blackhole
