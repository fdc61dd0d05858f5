# The node image is that of kind 0.31. It has DRA on, and a containerd that reads CDI specs.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    image: &image kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48
  - {role: worker, image: *image}
  - {role: worker, image: *image}
