{{/*
`helm upgrade --reuse-values` gives a newer chart none of its new values. So the templates read those as
(.Values.a).b, and repeat their defaults.
*/}}

{{- define "vipd.name" -}}
{{- contains "vipd" .Release.Name | ternary .Release.Name (printf "%s-vipd" .Release.Name) -}}
{{- end -}}

{{- define "vipd.selector" -}}
app.kubernetes.io/name: vipd
app.kubernetes.io/instance: {{ include "vipd.name" . | quote }}
{{- end -}}

{{/* NAMESPACE/NAME, or nothing if the nodes elect on the link alone. */}}
{{- define "vipd.lease" -}}
{{- if or .Values.vips .Values.dhcp -}}
{{- .Values.lease | default (.Values.controlPlane | ternary "kube-system/plndr-cp-lock" "") -}}
{{- end -}}
{{- end -}}

{{/* The local proxy's directory on the node, or nothing. */}}
{{- define "vipd.cache" -}}
{{- if and .Values.localProxy.address (ne .Values.localProxy.cache "none") -}}
{{- .Values.localProxy.cache -}}
{{- end -}}
{{- end -}}

{{/*
The release's DaemonSets as a JSON list, each with what its templates read of `$`. The workers' is like a release of
its own, with the Services and no VIP.
*/}}
{{- define "vipd.parts" -}}
{{- $chart := dict "AppVersion" .Chart.AppVersion -}}
{{- $release := dict "Name" .Release.Name "Namespace" .Release.Namespace -}}
{{- $parts := list (dict "Values" .Values "Chart" $chart "Release" $release) -}}
{{- if .Values.services.onWorkers -}}
{{- $values := deepCopy .Values -}}
{{- $_ := set $values "vips" list -}}
{{- $_ := set $values "controlPlane" false -}}
{{- $_ := set $values "balance" false -}}
{{- $_ := set $values "lease" "" -}}
{{- $_ := set $values.openstack "enabled" false -}}
{{- $release := dict "Name" (printf "%s-workers" (include "vipd.name" .)) "Namespace" .Release.Namespace -}}
{{- $parts = append $parts (dict "Values" $values "Chart" $chart "Release" $release "ControlPlaneVips" .Values.vips) -}}
{{- end -}}
{{- toJson $parts -}}
{{- end -}}

{{/* One argument. A kubelet would expand $(NAME), and turns $$ into $. */}}
{{- define "vipd.argument" -}}
{{- . | replace "$" "$$" | quote -}}
{{- end -}}

{{- define "vipd.image" -}}
{{- .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{- define "vipd.metricsPort" -}}
{{- (.Values.podMonitor).port | default 2112 | int -}}
{{- end -}}

{{/* The named pools as a JSON list. The others are texts. */}}
{{- define "vipd.namedPools" -}}
{{- $named := list -}}
{{- range .Values.services.pools -}}
{{- if kindIs "map" . -}}
{{- $named = append $named . -}}
{{- end -}}
{{- end -}}
{{- toJson $named -}}
{{- end -}}

{{/* Kubernetes' own default is to stop a pod before its successor starts, so that takes an explicit choice. */}}
{{- define "vipd.updateStrategy" -}}
{{- $strategy := .Values.updateStrategy | default (dict "type" "RollingUpdate") | deepCopy -}}
{{- if ne ($strategy.type | default "") "OnDelete" -}}
{{- $rolling := $strategy.rollingUpdate | default (dict "maxSurge" 1) -}}
{{- if and $rolling.maxSurge (not (hasKey $rolling "maxUnavailable")) -}}
{{- $_ := set $strategy "rollingUpdate" (set $rolling "maxUnavailable" 0) -}}
{{- end -}}
{{- end -}}
{{- toYaml $strategy -}}
{{- end -}}

{{/* A node need match only one term, so the role is added to each of the user's. */}}
{{- define "vipd.affinity" -}}
{{- $affinity := .Values.affinity | default dict | deepCopy -}}
{{- if or .Values.controlPlane .Values.services.onWorkers -}}
{{- $role := dict "key" "node-role.kubernetes.io/control-plane" "operator" (.Values.controlPlane | ternary "Exists" "DoesNotExist") -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $role) -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- $_ := set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{- with $affinity }}{{ toYaml . }}{{ end -}}
{{- end -}}

{{/* The container's variables. One of the user's replaces the chart's of that name. */}}
{{- define "vipd.env" -}}
{{- $own := dict "VIPD_NODE_NAME" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) -}}
{{- if .Values.keySecret -}}
{{- /* A kubelet updates a mounted Secret within about 90 s. */ -}}
{{- $_ := set $own "VIPD_KEY_ROTATION_DELAY" (dict "value" "3m") -}}
{{- end -}}
{{- range .Values.env -}}
{{- $_ := unset $own .name -}}
{{- end -}}
{{- range $name, $variable := $own }}
- {{ set $variable "name" $name | toJson }}
{{- end -}}
{{- range .Values.env }}
- {{ toJson . }}
{{- end -}}
{{- end -}}
