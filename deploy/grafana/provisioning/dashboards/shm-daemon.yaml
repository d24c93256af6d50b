apiVersion: 1
providers:
  - name: shm-daemon
    folder: shm-daemon
    type: file
    options:
      path: /etc/grafana/dashboards
