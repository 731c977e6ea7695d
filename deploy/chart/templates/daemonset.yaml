{{- $overlay := and (ne .Values.mode "plugins") (not .Values.uninstall) -}}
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
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      hostPID: true
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: {{ $overlay }}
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
        - name: install
          image: {{ include "cleat.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/cleat, install, --replace, --bin-dir, {{ print "/host" .Values.paths.cniBinDir | quote }}]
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
            # Every path but net-conf.json's is the node's own.
            - --host-root=/host
            - {{ print "--cni-bin-dir=" .Values.paths.cniBinDir | quote }}
            - {{ print "--cni-conf-dir=" .Values.paths.cniConfDir | quote }}
            - {{ print "--healthz-ip=" .Values.health.address | quote }}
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
            {{- else }}
            - --standalone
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
            {{- if .Values.apiServer.host }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ quote .Values.apiServer.host }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ quote .Values.apiServer.port }}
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
