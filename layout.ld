/* Orders an optimised build's code by when it runs. build.rs gives this file to the linker.
 *
 * The kernel maps a program in blocks of 64 KiB or more. Without this order, nearly every block has some function
 * that the daemon uses, and so most of the file stays in memory.
 *
 * A function goes to the first pattern that its mangled name matches: `4vipd6doctor` is the module vipd::doctor, and
 * `vipd..doctor` is a trait implemented for one of its types. Whatever matches none stays in .text, which the daemon
 * locks in memory. So a missing pattern only costs memory. List nothing that a group needs to take its VIPs.
 *
 * The daemon finds the parts by the markers in KEEP(). Each has a section to itself, since the linker would otherwise
 * merge it with an identical function elsewhere in its section.
 */

SECTIONS {
    /* The compiler merges identical functions under one of their names, so these stay locked whatever they name. */
    .text.shared : { *(.text.*drop_in_place* .text.*raw_vec* .text.*tracing*) }
    .text.end : { KEEP(*(.text.locked_end)) }
} INSERT AFTER .text;

SECTIONS {
    /* The daemon unmaps everything from here to the API client once it has started. */
    .text.rare_start : { KEEP(*(.text.rare_start)) }

    /* Other commands, optional features, and reports of bugs. */
    .text.rare : {
        *(.text.*4vipd6doctor* .text.*vipd..doctor* .text.*clap_complete* .text.*clap_mangen* .text.*4roff*)
        *(.text.*4vipd3cli4demo* .text.*4vipd3cli4wait* .text.*4vipd3cli6status* .text.*4vipd3cli6doctor*)
        *(.text.*6daemon9readiness* .text.*daemon..readiness* .text.*3bgp5trial* .text.*3udp8overhear* .text.*12key_rotation*)
        *(.text.*4vipd9openstack* .text.*vipd..openstack* .text.*4vipd8services* .text.*vipd..services*)
        *(.text.*3net6egress6worker* .text.*3net6egress5rules* .text.*3net6egress5stale*)
        *(.text.*4dhcp* .text.*..dhcp..* .text.*6daemon6leases*)
        *(.text.*4vipd4upnp* .text.*vipd..upnp* .text.*roxmltree* .text.*3net5vlans*)
        *(.text.*etcd* .text.*5tonic* .text.*$tonic..* .text.*prost* .text._ZN2h2* .text.*$h2..* .text.*tower*)
        *(.text.*6status7metrics* .text.*prometheus_client* .text.*iri_string* .text.*encoding_rs* .text.*annotate_snippets*)
        *(.text.*backtrace_rs* .text.*5gimli4read* .text.*9addr2line* .text.*miniz_oxide* .text.*14rustc_demangle2v0*)
        *(.text.*core..fmt..Debug* .text.*netlink_proto* .text.*netlink_packet*Parseable*)
        /* The standard library sorts in these ways only when there are more than 20 elements. */
        *(.text.*4sort*quicksort* .text.*4sort*drift* .text.*4sort*heapsort* .text.*4sort*ipnsort*)
        *(.text.*4sort*median* .text.*4sort*small_sort* .text.*4sort*sort?_stable* .text.*4sort*merge*)
    }

    /* The parts of a static C library that look up names, load libraries, and convert text. */
    .text.libc : {
        */libc.a:vf*printf*(.text) */libc.a:printf_fp*(.text) */libc.a:strto[dfl][d1_]*(.text) */libc.a:*case*_l-*(.text)
        */libc.a:gconv*(.text) */libc.a:w[fg]*ops*(.text) */libc.a:*gettext*(.text) */libc.a:loadmsgcat*(.text)
        */libc.a:getaddrinfo*(.text) */libc.a:res_[shqm]*(.text) */libc.a:dns-*(.text) */libc.a:files-*(.text)
        */libc.a:ns*(.text) */libc.a:dl-open*(.text) */libc.a:dl-close*(.text) */libc.a:dl-deps*(.text)
    }

    /* Settings from files and from kube-vip, kubeconfigs, and help. */
    .text.files : {
        *(.text.*serde_saphyr* .text.*granit_parser* .text.*kube_client* .text.*13help_template*)
        *(.text.*6config8kube_vip* .text.*6config6launch* .text.*6config4file* .text.*6config4yaml*)
    }

    /* The command line and the settings. */
    .text.startup : { *(.text.*clap_builder* .text.*4vipd3cli* .text.*4vipd6config* .text.*vipd..config*) }

    /* The API client, the checks and the proxy. This is locked too if a group has a store. */
    .text.api_start : { KEEP(*(.text.api_start)) }
    .text.api : {
        /* Peers sign their datagrams with SHA-256, so that part of ring is not listed. */
        *(.text.*rustls* .text.*webpki* .text.*4ring2ec* .text.*4ring3rsa* .text.*4ring4aead* .text.*4ring10arithmetic*)
        *libring-*:*25519*(.text*) *libring-*:*p256*(.text*) *libring-*:*p384*(.text*) *libring-*:*mont*(.text*)
        *libring-*:*aes*(.text*) *libring-*:*chacha*(.text*) *libring-*:*ghash*(.text*)
        *(.text.*hyper* .text._ZN4http* .text.*$http..* .text.*httparse* .text.*http_body* .text.*base64*)
        *(.text.*4vipd10kubernetes* .text.*vipd..kubernetes* .text.*4vipd4http* .text.*4vipd6health*)
        *(.text.*5store6driver* .text.*5store10kubernetes* .text.*store..kubernetes* .text.*two_leases*)
        *(.text.*4vipd5proxy* .text.*vipd..proxy* .text.*future..poll_fn* .text.*futures_util*)
        *(.text.*k8s_openapi* .text.*jiff* .text.*serde*)
    }

    /* This is locked too if the daemon has Services, a routed group or WireGuard tunnels. */
    .text.services_and_routes_start : { KEEP(*(.text.services_and_routes_start)) }
    .text.services_and_routes : {
        *(.text.*8election6assign* .text.*election..assign* .text.*6driver8services* .text.*driver..services*)
        *(.text.*4vipd3bgp* .text.*vipd..bgp* .text.*netgauze* .text.*3net8nftables* .text.*3net11port_filter*)
        *(.text.*3net6egress* .text.*3net7signals* .text.*4base6egress* .text.*base..egress*)
        *(.text.*3net9wireguard* .text.*9wireguard6worker* .text.*netlink_packet_wireguard* .text.*netlink_packet_generic*)
        *(.text.*9wireguard7catalog* .text.*9wireguard6secret* .text.*9wireguard9endpoints* .text.*9wireguard6follow*)
        *(.text.*9wireguard9handshake* .text.*9wireguard7publish* .text.*9wireguard6Runner*)
    }

    .text.start : { KEEP(*(.text.locked_start)) }
} INSERT BEFORE .text;

SECTIONS {
    .rodata.rare : { *(.rodata.*encoding_rs* .rodata.ecp_nistz256* .rodata.*k25519* .rodata.*core..fmt..Debug*) }
    .rodata.start : { KEEP(*(.rodata.locked_start)) }
} INSERT BEFORE .rodata;

SECTIONS { .rodata.end : { KEEP(*(.rodata.locked_end)) } } INSERT AFTER .rodata;
