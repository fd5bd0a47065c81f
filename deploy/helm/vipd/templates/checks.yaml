{{- /* What values.schema.json cannot refuse with a clear message. */}}
{{- if not (or .Values.vips .Values.dhcp .Values.localProxy.address .Values.services.enabled) }}
{{- fail "No VIP is given. Name the address to keep: --set 'vips={192.0.2.100}'" }}
{{- end }}
{{- if and .Values.dhcp (or .Values.vips (.Values.bgp).as) }}
{{- fail "dhcp leases a VIP on the link, so it cannot be given with vips or bgp." }}
{{- end }}
{{- if and .Values.balance (not .Values.controlPlane) }}
{{- fail "balance spreads connections over the API servers, so it needs controlPlane." }}
{{- end }}
{{- if and (or .Values.services.pools .Values.services.configMap) (not .Values.services.enabled) }}
{{- fail "services.pools or services.configMap is given without services.enabled." }}
{{- end }}
{{- if and .Values.services.onWorkers (not (and .Values.vips .Values.controlPlane .Values.services.enabled)) }}
{{- fail "services.onWorkers needs vips, controlPlane and services.enabled." }}
{{- end }}
{{- $bgp := .Values.bgp | default dict }}
{{- if and (or $bgp.peers $bgp.passwordSecret $bgp.bfd) (not $bgp.as) }}
{{- fail "bgp.as is missing. Give the nodes' AS number." }}
{{- end }}
{{- if and $bgp.as (not $bgp.peers) (or .Values.vips (not .Values.services.configMap)) }}
{{- fail "bgp.peers is missing. Name a router: --set 'bgp.peers={192.0.2.1:65001}'" }}
{{- end }}
{{- range keys (.Values.podLabels | default dict) }}
{{- if has . (list "app.kubernetes.io/name" "app.kubernetes.io/instance") }}
{{- fail (printf "podLabels has %s, by which the DaemonSet knows its pods. Remove it." .) }}
{{- end }}
{{- end }}
{{- $flags := dict }}
{{- range .Values.extraArgs }}
{{- $_ := set $flags . (print "extraArgs has " .) }}
{{- end }}
{{- range .Values.env }}
{{- $_ := set $flags (regexReplaceAll "^VIPD_" .name "--" | replace "_" "-" | lower) (print "env has " .name) }}
{{- end }}
{{- range $flag, $given := $flags }}
{{- if regexMatch "^--(lease|older-lease|label-node|control-plane|local-proxy|services|services-egress|services-lease|config-map|kube-vip-(services-lease|service-election|host-annotation))(=|$)" $flag }}
{{- fail (printf "%s, which the chart's roles would not follow. Use the values lease, controlPlane, localProxy and services, or `vipd manifest`." $given) }}
{{- end }}
{{- if and ($.Values.podMonitor).enabled (regexMatch "^--metrics-address(=|$)" $flag) }}
{{- fail (printf "%s, which podMonitor sets too. Remove it, and give the port as podMonitor.port." $given) }}
{{- end }}
{{- end }}
