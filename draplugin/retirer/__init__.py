"""The retirer, which sees the whole cluster. It lets rollouts go on, and removes what an uninstall has kept."""
