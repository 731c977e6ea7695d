{{- /* The forms of single values. A schema's error would show the regular expression, and no example. */ -}}
{{- $byte := "(25[0-5]|2[0-4][0-9]|1?[0-9]?[0-9])" }}
{{- $cidr4 := printf "(%s\\.){3}%s/(3[0-2]|[12]?[0-9])" $byte $byte }}
{{- $cidr6 := "[0-9A-Fa-f]*:[0-9A-Fa-f:]+/(12[0-8]|1[01][0-9]|[1-9]?[0-9])" }}
{{- $host := "[A-Za-z0-9.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*" }}
{{- $values := list
  (list "netConf.Network" .Values.netConf.Network $cidr4 "an IPv4 network such as 10.244.0.0/16")
  (list "netConf.IPv6Network" .Values.netConf.IPv6Network $cidr6 "an IPv6 network such as fd00:10:244::/56")
  (list "whereabouts.namespace" .Values.whereabouts.namespace "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?" "a namespace's name, of up to 63 lower-case letters, digits and inner dashes")
  (list "paths.cniBinDir" .Values.paths.cniBinDir "/.+" "an absolute path")
  (list "paths.cniConfDir" .Values.paths.cniConfDir "/.+" "an absolute path")
  (list "paths.kubeletDir" .Values.paths.kubeletDir "/.+" "an absolute path")
  (list "paths.criSocket" .Values.paths.criSocket "(/.+)?" "an absolute path")
  (list "apiServer.host" .Values.apiServer.host $host "a host's name or address, with no scheme, port or brackets")
  (list "monitoring.namespace" (.Values.monitoring).namespace "([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?" "a namespace's name")
  (list "monitoring.podMonitor.interval" ((.Values.monitoring).podMonitor).interval "([1-9][0-9]*[sm])?" "a time such as 30s or 1m")
  (list "monitoring.alerts.runbookURL" ((.Values.monitoring).alerts).runbookURL "(https?://[^#{ ]+)?" "a page's URL, with no anchor")
  (list "maxUnavailable" .Values.maxUnavailable "(100|[1-9][0-9]?)%" "a number, or a share from 1% to 100%")
}}
{{- range .Values.masquerade.exempt }}
{{- $values = append $values (list "masquerade.exempt" . (printf "%s|%s" $cidr4 $cidr6) "a network such as 192.168.0.0/16 or fd00::/8") }}
{{- end }}
{{- range $values }}
{{- $name := index . 0 }}
{{- $value := index . 1 }}
{{- $pattern := index . 2 }}
{{- $form := index . 3 }}
{{- if and (kindIs "string" $value) (not (regexMatch (printf "^(%s)$" $pattern) (toString $value))) }}
{{- fail (printf "%s: %q is not %s" $name $value $form) }}
{{- end }}
{{- end }}
