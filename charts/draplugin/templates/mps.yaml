{{- /*
The MPS pod runs the claims' control daemons, so that they outlive the driver. When it is deleted it stays until the
claims of its own daemons have ended. Any node may be relabelled into a group with MPS, so all GPU nodes get one.
*/}}
{{- if include "draplugin.someNodeHas" (list $ "mps" "true") }}
{{- $this := dict "root" . "part" "mps" }}
{{- $fake := not (include "draplugin.someNodeHasRealGpus" .) }}
{{- $kubeletDir := .Values.kubeletDir | trim | clean }}
{{- $stateDir := printf "%s/plugins/%s" $kubeletDir .Values.driverName }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "draplugin.metadata" $this }}
spec:
  {{- include "draplugin.rollout" $this | nindent 2 }}
  template:
    {{- include "draplugin.podMetadata" $this | nindent 4 }}
    spec:
      # It makes no request to the API server. On OpenShift, the account lets it be privileged.
      serviceAccountName: {{ include "draplugin.prefix" . }}-driver
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ .Values.drainSeconds | int64 }}
      # An MPS server knows its clients by their PIDs.
      hostPID: true
      enableServiceLinks: false
      {{- include "draplugin.scheduling" $this | nindent 6 }}
      containers:
        - name: mps
          {{- include "draplugin.image" $this | nindent 10 }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "supervise-mps.sh" | trim | nindent 14 }}
          env:
            {{- include "draplugin.nodeEnv" $this | nindent 12 }}
            {{- include "draplugin.hostEnv" . | nindent 12 }}
            - {name: DRAPLUGIN_MPS_SHM_DIR, value: /shm}
            - {name: DRAPLUGIN_MPS_SHM_SIZE, value: {{ (.Values.mps).shmSize | default "4Gi" | quote }}}
          # It has no liveness probe, since a restart of the container would end every daemon.
          readinessProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 4
            timeoutSeconds: 3
          {{- with (.Values.mps).resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          # It has the driver's paths, and after an uninstall it undoes the driver's changes to the GPUs.
          volumeMounts:
            - {name: kubelet, mountPath: {{ $kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: {{ $stateDir | quote }}}
            - {name: cdi, mountPath: /cdi}
            # It mounts a tmpfs here for each daemon, which the runtime must see.
            - {name: shm, mountPath: /shm, mountPropagation: Bidirectional}
            {{- if $fake }}
            - {name: host, mountPath: /host/proc, readOnly: true}
            {{- else }}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $kubeletDir | quote }}, type: Directory}}
        - {name: state, hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: {{ .Values.cdiDir | trim | clean | quote }}, type: DirectoryOrCreate}}
        - {name: shm, hostPath: {path: /dev/shm/draplugin-{{ .Values.driverName }}, type: DirectoryOrCreate}}
        - {name: host, hostPath: {path: {{ $fake | ternary "/proc" "/" }}, type: Directory}}
{{- end }}
