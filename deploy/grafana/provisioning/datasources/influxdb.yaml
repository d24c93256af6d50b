# InfluxQL, which InfluxDB 1, 2 and 3 share. The values come from Grafana's environment.
apiVersion: 1
datasources:
  - name: shm-daemon
    uid: shm-influxdb
    type: influxdb
    access: proxy
    url: $INFLUXDB_URL
    jsonData:
      dbName: $INFLUXDB_DATABASE
      httpMode: POST
      timeInterval: 1s
      httpHeaderName1: Authorization
    secureJsonData:
      httpHeaderValue1: Token $INFLUXDB_TOKEN
