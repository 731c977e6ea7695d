{{- /* Mistakes that span several values, which a schema cannot explain. */ -}}
{{- if and .Values.handover (not .Values.uninstall) }}
{{- fail "handover needs uninstall=true" }}
{{- end }}
{{- if and .Values.handover (eq .Values.mode "overlay") }}
{{- fail "handover needs mode flannel or plugins: in mode overlay there is no other network to hand the pods to" }}
{{- end }}
{{- if and (eq .Values.mode "flannel") (not (or .Values.uninstall .Values.existingConfigMap .Values.netConf.Network .Values.netConf.IPv6Network)) }}
{{- fail "mode flannel needs Flannel's own net-conf.json: set existingConfigMap, or copy it to netConf, Network included" }}
{{- end }}
{{- if and (or .Values.multiNetwork.hotPlug .Values.multiNetwork.multusConfig) (not (include "cleat.multiNetwork" .)) }}
{{- fail "multiNetwork.hotPlug and multiNetwork.multusConfig need multiNetwork.enabled=true" }}
{{- end }}
