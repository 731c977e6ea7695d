{{- define "cleat.labels" -}}
app.kubernetes.io/name: cleat
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cleat.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- /* Not empty if the agent serves pods with several networks. */}}
{{- define "cleat.multiNetwork" -}}
{{- $enabled := toString .Values.multiNetwork.enabled }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (ne .Values.mode "flannel")) }}true{{ end }}
{{- end }}

{{- /* auto, true or false. After --reuse-values, an older release's values lack the key. */}}
{{- define "cleat.networkPolicySetting" -}}
{{ dig "enabled" "auto" (.Values.networkPolicy | default dict) | toString }}
{{- end }}

{{- /* Not empty if the agent enforces NetworkPolicy. */}}
{{- define "cleat.networkPolicy" -}}
{{- $enabled := include "cleat.networkPolicySetting" . }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (has .Values.mode (list "overlay" "calico"))) }}true{{ end }}
{{- end }}

{{- /* Not empty if the agent records flows. */}}
{{- define "cleat.flows" -}}
{{- $enabled := dig "enabled" "auto" (.Values.flows | default dict) | toString }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (ne .Values.mode "plugins")) }}true{{ end }}
{{- end }}

{{- /* Not empty if ValidatingAdmissionPolicies confine the agent. */}}
{{- define "cleat.admissionPolicy" -}}
{{- $enabled := dig "enabled" "auto" (.Values.admissionPolicy | default dict) | toString }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version)) }}true{{ end }}
{{- end }}

{{- /* The plugins that stay their makers': in these modes, their own daemons serve them. */}}
{{- define "cleat.except" -}}
{{- $names := get (dict "overlay" list "calico" list "flannel" (list "calico" "calico-ipam") "plugins" (list "flannel" "calico" "calico-ipam")) .Values.mode }}
{{- if not (include "cleat.multiNetwork" .) }}
{{- $names = concat $names (list "multus" "multus-shim" "whereabouts") }}
{{- end }}
{{- join "," $names }}
{{- end }}

{{- define "cleat.apiServer" -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ quote .Values.apiServer.host }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ quote .Values.apiServer.port }}
{{- end }}

{{- /* Prometheus scrapes a pod at its node's address. The agent takes 0.0.0.0 to mean every address of both families. */}}
{{- define "cleat.healthAddress" -}}
{{- $scraped := and ((.Values.monitoring).podMonitor).enabled (not .Values.uninstall) }}
{{- if and $scraped (eq .Values.health.address "127.0.0.1") }}0.0.0.0{{ else }}{{ .Values.health.address }}{{ end }}
{{- end }}
