{{- $overlay := and (has .Values.mode (list "overlay" "flannel")) (not .Values.uninstall) -}}
{{- $calico := and (eq .Values.mode "calico") (not .Values.uninstall) -}}
{{- $multi := and (ne (include "cleat.multiNetwork" .) "") (not .Values.uninstall) -}}
{{- $multusConfig := and $multi .Values.multiNetwork.multusConfig -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cleat.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cleat.labels" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ ternary "100%" .Values.maxUnavailable .Values.uninstall }}
  template:
    metadata:
      labels:
        {{- include "cleat.labels" . | nindent 8 }}
      annotations:
        # The agent reads net-conf.json once, so a change must restart it.
        checksum/net-conf: {{ toJson .Values.netConf | sha256sum | quote }}
        {{- with $multusConfig }}
        checksum/multus-config: {{ toJson . | sha256sum | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      hostPID: true
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: {{ or $overlay $calico $multi }}
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if not .Values.uninstall }}
      initContainers:
        {{- if or $calico (eq .Values.mode "overlay") }}
        {{- if $calico }}
        # Stops here, with the node unchanged, if Cleat cannot do what Calico does there.
        {{- else }}
        # Stops here, with the node unchanged, if the cluster has Calico's own policies or address blocks.
        {{- end }}
        - name: preflight
          image: {{ include "cleat.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/cleatd, --preflight]
          {{- if $calico }}
          args:
            - --calico
            - --bgp-secret-namespace={{ .Values.calico.bgp.secretNamespace | default .Release.Namespace }}
            - --host-root=/host
            - {{ print "--cni-bin-dir=" .Values.paths.cniBinDir | quote }}
            - {{ print "--cni-conf-dir=" .Values.paths.cniConfDir | quote }}
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer, readOnly: true}
          {{- end }}
          {{- if or $calico .Values.apiServer.host }}
          env:
            {{- if $calico }}
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- end }}
            {{- if .Values.apiServer.host }}
            {{- include "cleat.apiServer" . | nindent 12 }}
            {{- end }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            {{- if $calico }}
            # It enters the host's root, and reads the rules of iptables-legacy.
            capabilities: {drop: [ALL], add: [SYS_CHROOT, NET_ADMIN]}
            {{- else }}
            capabilities: {drop: [ALL]}
            {{- end }}
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
        {{- end }}
        - name: install
          image: {{ include "cleat.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/cleat, install]
          args:
            - {{ print "--bin-dir=/host" .Values.paths.cniBinDir | quote }}
            - --replace
            {{- if or $calico (eq .Values.mode "overlay") }}
            - --replace-calico
            {{- end }}
            {{- with include "cleat.except" . }}
            - --except={{ . }}
            {{- end }}
          securityContext:
            privileged: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: plugins
              mountPath: {{ print "/host" .Values.paths.cniBinDir | quote }}
      {{- end }}
      containers:
        - name: cleatd
          image: {{ include "cleat.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/cleatd]
          args:
            # Every path but those of the ConfigMaps' files is the node's own.
            - --host-root=/host
            - {{ print "--cni-bin-dir=" .Values.paths.cniBinDir | quote }}
            - {{ print "--cni-conf-dir=" .Values.paths.cniConfDir | quote }}
            - {{ print "--healthz-ip=" (include "cleat.healthAddress" .) | quote }}
            - --healthz-port={{ .Values.health.port }}
            {{- with .Values.paths.criSocket }}
            - {{ print "--cri-socket=" . | quote }}
            {{- end }}
            {{- if .Values.uninstall }}
            - --uninstall
            {{- if .Values.handover }}
            - --handover
            {{- end }}
            {{- else }}
            {{- if $overlay }}
            - --kube-subnet-mgr
            - --net-config-path=/etc/cleat/net-conf.json
            - --write-conflist
            {{- if eq .Values.mode "overlay" }}
            - --ip-blackhole-route
            {{- end }}
            {{- if .Values.masquerade.enabled }}
            - --ip-masq
            {{- range .Values.masquerade.exempt }}
            - --masquerade-exempt={{ . }}
            {{- end }}
            {{- end }}
            {{- else if $calico }}
            - --calico
            {{- with .Values.calico.pool }}
            {{- range compact (list .cidr .ipv6Cidr) }}
            - --calico-pool={{ . }}
            {{- end }}
            - --calico-pool-encapsulation={{ .encapsulation }}
            - --calico-pool-nat-outgoing={{ .natOutgoing }}
            - --calico-pool-block-size={{ .blockSize }}
            - --calico-pool-ipv6-block-size={{ .ipv6BlockSize }}
            {{- end }}
            - --calico-reclaim={{ .Values.calico.reclaimSeconds }}s
            - --bgp-secret-namespace={{ .Values.calico.bgp.secretNamespace | default .Release.Namespace }}
            - --write-conflist
            {{- range .Values.masquerade.exempt }}
            - --masquerade-exempt={{ . }}
            {{- end }}
            {{- else }}
            - --standalone
            {{- end }}
            {{- if include "cleat.networkPolicy" . }}
            - --network-policy
            {{- if (.Values.networkPolicy).audit }}
            - --policy-audit
            {{- end }}
            {{- if (.Values.networkPolicy).keepConnections }}
            - --policy-keep-connections
            {{- end }}
            {{- range ((.Values.networkPolicy).dns).resolvers }}
            - {{ print "--policy-dns-resolver=" . | quote }}
            {{- end }}
            {{- with ((.Values.networkPolicy).dns).minTTL }}
            - --policy-dns-min-ttl={{ . }}
            {{- end }}
            {{- else if eq (include "cleat.networkPolicySetting" .) "false" }}
            - --network-policy=false
            {{- end }}
            {{- if include "cleat.flows" . }}
            - --flows
            {{- with (.Values.flows).log }}
            - {{ print "--flows-log=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if $multi }}
            - --multi-network
            - {{ print "--kubelet-dir=" .Values.paths.kubeletDir | quote }}
            - {{ print "--whereabouts-namespace=" .Values.whereabouts.namespace | quote }}
            - --whereabouts-reclaim={{ .Values.whereabouts.reclaimSeconds | int }}s
            {{- if .Values.multiNetwork.hotPlug }}
            - --hot-plug
            {{- end }}
            {{- if $multusConfig }}
            - --multus-config=/etc/multus/daemon-config.json
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # For `kubectl exec ... -- /cleat`.
            - name: CLEAT_BIN_DIR
              value: {{ quote .Values.paths.cniBinDir }}
            - name: CLEAT_CONF_DIR
              value: {{ quote .Values.paths.cniConfDir }}
            {{- if .Values.apiServer.host }}
            {{- include "cleat.apiServer" . | nindent 12 }}
            {{- end }}
          ports:
            - name: health
              containerPort: {{ .Values.health.port }}
          # The kubelet shares the node's loopback.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: health, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: health, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            privileged: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: host
              mountPath: /host
              # Pods' namespaces are mounted after the agent has started.
              mountPropagation: HostToContainer
            {{- if $overlay }}
            - name: config
              mountPath: /etc/cleat
              readOnly: true
            {{- end }}
            {{- if $multusConfig }}
            - name: multus-config
              mountPath: /etc/multus
              readOnly: true
            {{- end }}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        {{- if not .Values.uninstall }}
        # A volume of its own, so that the node resolves any symbolic link on the way.
        - name: plugins
          hostPath: {path: {{ quote .Values.paths.cniBinDir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $overlay }}
        - name: config
          configMap:
            name: {{ .Values.existingConfigMap | default .Release.Name | quote }}
        {{- end }}
        {{- if $multusConfig }}
        - name: multus-config
          configMap:
            name: {{ .Release.Name }}-multus
        {{- end }}
