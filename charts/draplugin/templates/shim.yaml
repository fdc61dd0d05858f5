{{- /* The shim: the small pod beside each driver that unprepares claims when the driver cannot. It has no GPU access. */}}
{{- if .Values.shim.enabled }}
{{- $this := dict "root" . "part" "shim" }}
{{- $kubeletDir := .Values.kubeletDir | trim | clean }}
{{- $stateDir := printf "%s/plugins/%s/draplugin" $kubeletDir .Values.driverName }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "draplugin.metadata" $this }}
spec:
  {{- include "draplugin.rollout" $this | nindent 2 }}
  template:
    {{- include "draplugin.podMetadata" $this | nindent 4 }}
    spec:
      serviceAccountName: {{ include "draplugin.name" $this }}
      # The pod goes as soon as its drain is over, which is usually at once.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds | int64 }}
      # So that the pause container reaps orphans.
      shareProcessNamespace: true
      enableServiceLinks: false
      {{- include "draplugin.scheduling" $this | nindent 6 }}
      containers:
        - name: shim
          {{- include "draplugin.image" $this | nindent 10 }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "supervise.sh" | trim | nindent 14 }}
            - supervise
            - shim
          env:
            {{- include "draplugin.nodeEnv" $this | nindent 12 }}
            - {name: DRAPLUGIN_DEVICE_PLUGINS_DIR, value: /device-plugins}
            {{- include "draplugin.hookEnv" . | indent 12 }}
          {{- include "draplugin.portsAndProbes" $this | nindent 10 }}
          lifecycle:
            preStop:
              exec: {command: [draplugin, drain]}
          {{- with .Values.shim.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsUser: 0
            # SELinux would keep an ordinary container from the kubelet's directory and the driver's socket.
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # For the kubelet's list of claims, which it replaces by renaming.
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubeletDir | quote }}}
            - {name: state, mountPath: {{ $stateDir | quote }}}
            - {name: cdi, mountPath: /cdi}
            # To see what a device plugin has handed out, and to hold its place once it has left.
            - {name: device-plugins, mountPath: /device-plugins}
            {{- with include "draplugin.hookDir" . }}
            # After an uninstall, it removes NVIDIA's hook with the node's last claim.
            - {name: cdi-hook, mountPath: {{ . | quote }}}
            {{- end }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubeletDir | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}}
        # The kubelet has it here, whatever its --root-dir is.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: cdi, hostPath: {path: {{ .Values.cdiDir | trim | clean | quote }}, type: DirectoryOrCreate}}
        {{- with include "draplugin.hookDir" . }}
        - {name: cdi-hook, hostPath: {path: {{ . | quote }}}}
        {{- end }}
{{- end }}
