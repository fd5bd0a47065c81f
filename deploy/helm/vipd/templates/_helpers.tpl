{{- define "vipd.name" -}}
{{- contains "vipd" .Release.Name | ternary .Release.Name (printf "%s-vipd" .Release.Name) -}}
{{- end -}}

{{- define "vipd.selector" -}}
app.kubernetes.io/name: vipd
app.kubernetes.io/instance: {{ include "vipd.name" . | quote }}
{{- end -}}

{{/* NAMESPACE/NAME, or nothing if the nodes elect on the link alone. */}}
{{- define "vipd.lease" -}}
{{- if .Values.vips -}}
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
