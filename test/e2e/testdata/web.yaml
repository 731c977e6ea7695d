# Answers on each port with its own address and that port. Once both listen, it
# writes the address to /tmp/listening.
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  nodeName: n1
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: bed.local/busybox:1
      ports:
        - {containerPort: 80, hostPort: 80}
        - {containerPort: 443, hostPort: 443}
      command:
        - sh
        - -ec
        - |
          address=$(ip -4 -o addr show eth0 | awk -F '[ /]+' '{print $4}')
          for port in 80 443; do
            nc -ll -p $port -e echo $address:$port &
            until netstat -ltn | grep -q ":$port "; do sleep 0.1; done
          done
          echo $address >/tmp/listening
          wait
