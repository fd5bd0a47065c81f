{{- range $ := include "vipd.parts" . | fromJsonArray }}
{{- if or (include "vipd.lease" .) .Values.localProxy.address .Values.services.enabled .Values.wireguardSecret }}
{{- $account := include "vipd.name" $ }}
{{- $role := printf "%s:%s" $.Release.Namespace $account }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $account "namespace" $.Release.Namespace) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- with include "vipd.lease" . }}
{{- $lease := splitList "/" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "{{ $role }}:lease", namespace: {{ first $lease | quote }}}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ last $lease | quote }}]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "{{ $role }}:lease", namespace: {{ first $lease | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $role }}:lease"}
subjects: {{ toJson $subjects }}
{{- end }}
{{- with .Values.wireguardSecret }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "{{ $role }}:wireguard", namespace: {{ quote $.Release.Namespace }}}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "{{ $role }}:wireguard", namespace: {{ quote $.Release.Namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $role }}:wireguard"}
subjects: {{ toJson $subjects }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "{{ $role }}:discovery"}
rules:
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  {{- if include "vipd.lease" . }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "{{ $role }}:discovery"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $role }}:discovery"}
subjects: {{ toJson $subjects }}
{{- end }}
{{- end }}
