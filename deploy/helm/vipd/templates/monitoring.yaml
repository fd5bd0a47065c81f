{{- $name := include "vipd.name" . }}
{{- $labels := include "vipd.selector" . | fromYaml }}
{{- if (.Values.podMonitor).enabled }}
{{- $port := include "vipd.metricsPort" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge dict (.Values.podMonitor.labels | default dict) $labels | toJson }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [vipd]}
      - key: app.kubernetes.io/instance
        operator: In
        values:
          {{- range include "vipd.parts" . | fromJsonArray }}
          - {{ include "vipd.name" . | quote }}
          {{- end }}
  podMetricsEndpoints:
    - relabelings:
        # The pods declare no port, as a host port would keep a new pod from starting beside the old one.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ $port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ $port }}"}
        # Those two pods have one address. With the same labels they are one target, and not two holders.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
{{- end }}
{{- if (.Values.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge dict (.Values.prometheusRule.labels | default dict) $labels | toJson }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "{{ $name }}-dashboard"
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  vipd.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
