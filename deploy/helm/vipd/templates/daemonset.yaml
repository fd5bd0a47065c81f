{{- range $ := include "vipd.parts" . | fromJsonArray }}
{{- $onlyProxy := and .Values.localProxy.address (not (or .Values.vips .Values.dhcp .Values.services.enabled)) }}
{{- $cache := include "vipd.cache" . }}
{{- $bgp := .Values.bgp | default dict }}
{{- $directories := list }}
{{- range compact (list $cache (.Values.stateDir | default (and .Values.dhcp "/var/lib/vipd"))) }}
{{- $directories = append $directories (clean .) | uniq | sortAlpha }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "vipd.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "vipd.selector" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "vipd.selector" . | nindent 6 }}
  # A new pod waits beside the old one, and is handed the VIP in place.
  minReadySeconds: 5
  updateStrategy:
    {{- include "vipd.updateStrategy" . | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "vipd.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- if or (include "vipd.lease" .) .Values.localProxy.address .Values.services.enabled .Values.wireguardSecret }}
      serviceAccountName: {{ include "vipd.name" . | quote }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with include "vipd.affinity" . }}
      affinity:
        {{- . | nindent 8 }}
      {{- end }}
      {{- if or .Values.controlPlane $onlyProxy }}
      tolerations:
        - operator: Exists
      {{- else }}
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists}
      {{- end }}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with dig "priorityClassName" "system-node-critical" .Values }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: vipd
          image: {{ include "vipd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            {{- range .Values.vips }}
            - {{ include "vipd.argument" (print "--vip=" .) }}
            {{- end }}
            {{- with .Values.interface }}
            - {{ include "vipd.argument" (print "--interface=" .) }}
            {{- end }}
            {{- with .Values.dhcp }}
            - {{ include "vipd.argument" (print "--dhcp=" .) }}
            {{- end }}
            {{- if .Values.controlPlane }}
            - --control-plane
            {{- end }}
            {{- with .Values.lease }}
            - {{ include "vipd.argument" (print "--lease=" .) }}
            {{- end }}
            {{- with .Values.localProxy.address }}
            - {{ include "vipd.argument" (print "--local-proxy=" .) }}
            {{- range $.Values.localProxy.seeds }}
            - {{ include "vipd.argument" (print "--local-proxy-seed=" .) }}
            {{- end }}
            {{- if ne $cache "/var/lib/vipd" }}
            - {{ include "vipd.argument" (print "--local-proxy-cache=" $.Values.localProxy.cache) }}
            {{- end }}
            {{- end }}
            {{- if .Values.balance }}
            - --balance
            {{- end }}
            {{- with $bgp.as }}
            - --bgp-as={{ kindIs "string" . | ternary . (int64 .) }}
            {{- end }}
            {{- range $bgp.peers }}
            - {{ include "vipd.argument" (print "--bgp-peer=" .) }}
            {{- end }}
            {{- if $bgp.passwordSecret }}
            - --bgp-password-file=/etc/vipd-bgp/{{ $bgp.passwordKey | default "password" }}
            {{- end }}
            {{- if $bgp.bfd }}
            - --bfd
            {{- end }}
            {{- if .Values.services.enabled }}
            - --services
            {{- range .Values.services.pools }}
            {{- if kindIs "string" . }}
            - {{ include "vipd.argument" (print "--pool=" .) }}
            {{- end }}
            {{- end }}
            {{- with include "vipd.namedPools" . | fromJsonArray }}
            - {{ include "vipd.argument" (print "--pools=" (toJson .)) }}
            {{- end }}
            {{- with .Values.services.configMap }}
            - {{ include "vipd.argument" (print "--config-map=" .) }}
            {{- end }}
            {{- range .Values.services.classes }}
            - {{ include "vipd.argument" (print "--services-class=" .) }}
            {{- end }}
            {{- range .ControlPlaneVips }}
            {{- /* The workers learn a VIP that is a DNS name from its Lease. */}}
            {{- if regexMatch "^[0-9.]+([/%]|$)|:" . }}
            - {{ include "vipd.argument" (print "--services-reserved=" (regexFind "^[^/%]+" .)) }}
            {{- end }}
            {{- end }}
            {{- if and .Values.controlPlane .Values.services.onWorkers (not (regexMatch "--services-on-excluded-nodes" (join " " .Values.extraArgs))) }}
            - --services-on-excluded-nodes=false
            {{- end }}
            {{- if .Values.services.egress }}
            - --services-egress
            {{- end }}
            {{- with .Values.services.lease }}
            - {{ include "vipd.argument" (print "--services-lease=" .) }}
            {{- end }}
            {{- end }}
            {{- with .Values.wireguardSecret }}
            - --wireguard-secret={{ $.Release.Namespace }}/{{ . }}
            {{- end }}
            {{- with .Values.stateDir }}
            - {{ include "vipd.argument" (print "--state-dir=" .) }}
            {{- end }}
            {{- if .Values.keySecret }}
            - --key-file=/etc/vipd/key
            {{- end }}
            {{- if (.Values.podMonitor).enabled }}
            - --metrics-address=:{{ include "vipd.metricsPort" . }}
            {{- end }}
            {{- if .Values.openstack.enabled }}
            - --openstack
            - --openstack-credentials=/etc/openstack/{{ .Values.openstack.key }}
            {{- with .Values.openstack.cloud }}
            - {{ include "vipd.argument" (print "--openstack-cloud=" .) }}
            {{- end }}
            {{- with .Values.openstack.caKey }}
            - --openstack-ca-file=/etc/openstack/{{ . }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ include "vipd.argument" . }}
            {{- end }}
          env:
            {{- include "vipd.env" . | trim | nindent 12 }}
          {{- if dig "startupProbe" "enabled" true .Values }}
          # A new pod replaces the old one only once it has shown that it can serve.
          startupProbe:
            exec: {command: [/vipd, ready]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 1000000
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]{{ if not $onlyProxy }}, add: [NET_ADMIN, NET_RAW]{{ end }}}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          {{- if or $directories .Values.keySecret $bgp.passwordSecret .Values.openstack.enabled .Values.extraVolumeMounts }}
          volumeMounts:
            {{- range $index, $directory := $directories }}
            - {name: host-{{ $index }}, mountPath: {{ quote $directory }}, readOnly: false}
            {{- end }}
            {{- if .Values.keySecret }}
            - {name: key, mountPath: /etc/vipd, readOnly: true}
            {{- end }}
            {{- if $bgp.passwordSecret }}
            - {name: bgp-password, mountPath: /etc/vipd-bgp, readOnly: true}
            {{- end }}
            {{- if .Values.openstack.enabled }}
            - {name: openstack, mountPath: /etc/openstack, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
      {{- if or $directories .Values.keySecret $bgp.passwordSecret .Values.openstack.enabled .Values.extraVolumes }}
      volumes:
        {{- range $index, $directory := $directories }}
        - name: host-{{ $index }}
          hostPath: {path: {{ quote $directory }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.keySecret }}
        - name: key
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- with $bgp.passwordSecret }}
        - name: bgp-password
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- if .Values.openstack.enabled }}
        # The VIP must come up without it.
        - name: openstack
          secret: {secretName: {{ quote .Values.openstack.secret }}, defaultMode: 256, optional: true}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
{{- end }}
