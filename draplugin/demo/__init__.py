"""The demo, and the stand-ins for the kubelet and the API server that it shares with the fast tests."""
