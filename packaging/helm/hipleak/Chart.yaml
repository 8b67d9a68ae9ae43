apiVersion: v2
name: hipleak
description: Finds GPU runtime leaks on every node, with eBPF
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [gpu, rocm, cuda, ebpf, prometheus]
