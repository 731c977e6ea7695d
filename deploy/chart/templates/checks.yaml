{{- /* Mistakes that span several values, which a schema cannot explain. */ -}}
{{- if and .Values.handover (not .Values.uninstall) }}
{{- fail "handover needs uninstall=true" }}
{{- end }}
{{- if and .Values.handover (eq .Values.mode "overlay") }}
{{- fail "handover needs mode flannel, calico or plugins: in mode overlay there is no other network to hand the pods to" }}
{{- end }}
{{- if and (eq .Values.mode "flannel") (not (or .Values.uninstall .Values.existingConfigMap .Values.netConf.Network .Values.netConf.IPv6Network)) }}
{{- fail "mode flannel needs Flannel's own net-conf.json: set existingConfigMap, or copy it to netConf, Network included" }}
{{- end }}
{{- if and (eq .Values.mode "calico") (or .Values.existingConfigMap .Values.netConf.Network .Values.netConf.IPv6Network (ne (dig "Backend" "Type" "vxlan" .Values.netConf) "vxlan")) }}
{{- fail "netConf and existingConfigMap are not for mode calico: there the IPPools give the networks and the tunnel" }}
{{- end }}
{{- if and (eq .Values.mode "calico") (not .Values.masquerade.enabled) }}
{{- fail "masquerade.enabled is not for mode calico: there each IPPool's natOutgoing decides" }}
{{- end }}
{{- if and (or .Values.multiNetwork.hotPlug .Values.multiNetwork.multusConfig) (not (include "cleat.multiNetwork" .)) }}
{{- fail "multiNetwork.hotPlug and multiNetwork.multusConfig need multiNetwork.enabled=true" }}
{{- end }}
{{- if and (include "cleat.networkPolicy" .) (eq .Values.mode "plugins") }}
{{- fail "networkPolicy.enabled needs mode overlay, flannel or calico: in mode plugins, policy is left to the cluster's own network" }}
{{- end }}
{{- if and (eq (include "cleat.networkPolicySetting" .) "false") (eq .Values.mode "calico") (not .Values.uninstall) }}
{{- fail "networkPolicy.enabled=false: in mode calico, policy is always on; networkPolicy.audit=true makes it drop nothing" }}
{{- end }}
{{- /* With an explicit false, they are left over from --reuse-values. */}}
{{- if and (eq (include "cleat.networkPolicySetting" .) "auto") (not (include "cleat.networkPolicy" .)) }}
{{- if or (.Values.networkPolicy).audit (.Values.networkPolicy).keepConnections }}
{{- fail "networkPolicy.audit and networkPolicy.keepConnections need networkPolicy.enabled=true" }}
{{- end }}
{{- end }}
{{- with ((.Values.networkPolicy).dns).minTTL }}
{{- $seconds := 0 }}
{{- range regexFindAll "[0-9]+[hms]" . -1 }}
{{- $seconds = addf $seconds (mulf (regexFind "[0-9]+" .) (get (dict "h" 3600 "m" 60 "s" 1) (regexFind "[hms]" .))) }}
{{- end }}
{{- if or (lt (float64 $seconds) 1.0) (gt (float64 $seconds) 43200.0) }}
{{- fail (printf "networkPolicy.dns.minTTL: %q is not from 1s to 12h" .) }}
{{- end }}
{{- end }}
{{- if and (eq (include "cleat.networkPolicySetting" .) "auto") (not (include "cleat.networkPolicy" .)) (not .Values.uninstall) }}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "DaemonSet" .Release.Namespace .Release.Name) }}
{{- if has "--network-policy" (.args | default list) }}
{{- fail "this release enforces NetworkPolicy, and these values do not say whether it still should: set networkPolicy.enabled to true or false" }}
{{- end }}
{{- end }}
{{- end }}
{{- with (.Values.flows).log }}
{{- if not (or (eq . "-") (hasPrefix "/" .)) }}
{{- fail (printf "flows.log: %q is not an absolute path, or \"-\"" .) }}
{{- else if and (eq (toString $.Values.flows.enabled) "auto") (not (include "cleat.flows" $)) }}
{{- fail "flows.log needs flows.enabled=true" }}
{{- end }}
{{- end }}
{{- if and (.Values.viewer).subjects (not (.Values.viewer).enabled) }}
{{- fail "viewer.subjects needs viewer.enabled=true" }}
{{- else if and (.Values.viewer).enabled (not (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version)) }}
{{- fail "viewer.enabled needs Kubernetes 1.30, since only a ValidatingAdmissionPolicy keeps its role from giving a shell" }}
{{- end }}
