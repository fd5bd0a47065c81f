{{- range $ := include "vipd.parts" . | fromJsonArray }}
{{- if .Values.services.enabled }}
{{- $account := include "vipd.name" . }}
{{- $role := printf "%s:%s" .Release.Namespace $account }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $account "namespace" .Release.Namespace) }}
{{- $lease := splitList "/" (.Values.services.lease | default "kube-system/vipd-services") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "{{ $role }}:services"}
rules:
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  {{- if or .Values.services.configMap (include "vipd.namedPools" . | contains "\"namespace-selector\":") }}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.services.egress }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "{{ $role }}:services"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $role }}:services"}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "{{ $role }}:services-lease", namespace: {{ first $lease | quote }}}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ last $lease | quote }}, "{{ last $lease }}-pools", "{{ last $lease }}-subnets", "{{ last $lease }}-settings"]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "{{ $role }}:services-lease", namespace: {{ first $lease | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $role }}:services-lease"}
subjects: {{ toJson $subjects }}
{{- with .Values.services.configMap }}
{{- $configMap := splitList "/" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "{{ $role }}:config-map", namespace: {{ first $configMap | quote }}}
rules:
  - {apiGroups: [""], resources: [configmaps, secrets], resourceNames: [{{ last $configMap | quote }}], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "{{ $role }}:config-map", namespace: {{ first $configMap | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $role }}:config-map"}
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
{{- end }}
