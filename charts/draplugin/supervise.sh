# The first process of the driver's and the shim's container. The kubelet does not restart the container of a pod that
# is being deleted, and that pod may be the last that can unprepare the node's claims. So once the pod has been told to
# stop, a process that crashes is followed by a stand-in, until one ends in order or no claim is left.
# Before that, the container ends with its process.
has_claims() {
  if read -r claims < "$DRAPLUGIN_KUBELET_DIR/dra_manager_state" || [ -n "$claims" ]; then
    case $claims in *"\\\"$DRAPLUGIN_DRIVER_NAME\\\":"*) return ;; *DRACheckpoint*) return 1 ;; esac
  fi
  set -- "$DRAPLUGIN_KUBELET_DIR/plugins/$DRAPLUGIN_DRIVER_NAME"/draplugin/claims/*.hold
  [ -e "$1" ]
}

stopping=
stood_in=
stuck=
# From the preStop hook, which has killed the process in vain.
trap 'stuck=$child' USR1
trap 'stopping=yes; kill -TERM "$child"' TERM INT
draplugin "$@" &
child=$!
[ -z "$stopping" ] || kill -TERM "$child"
while :; do
  wait "$child"
  status=$?
  # A signal ends the wait too, and then the child's own status is still to come.
  if [ -e "/proc/$child" ] && [ "$stuck" != "$child" ]; then continue; fi
  # 2 is from an image that has no stand-in yet.
  if [ -z "$stopping" ] || [ "$status" -eq 0 ] || [ "$status" -eq 2 ]; then exit "$status"; fi
  if [ -n "$stood_in" ] && ! has_claims; then exit "$status"; fi
  stood_in=yes
  sleep 0.5
  draplugin drain --stand-in &
  child=$!
done
