package nettest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// EtcdURL is where a LAN's etcd listens.
const EtcdURL = "http://" + LANV4 + ":2379"

// StartEtcd runs Debian's etcd on the gateway. Its data lasts until the LAN ends.
func (l *LAN) StartEtcd(args ...string) *Daemon {
	l.t.Helper()
	etcd := l.Start([]string{"GOGC=400", "GOMAXPROCS=1"}, "etcd", slices.Concat([]string{
		"--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--logger=zap", "--log-level=warn",
		// A quick election, with few enough ticks that an idle etcd costs little.
		fmt.Sprint("--heartbeat-interval=", Scaled(30*time.Millisecond).Milliseconds()),
		fmt.Sprint("--election-timeout=", Scaled(150*time.Millisecond).Milliseconds()),
		"--listen-client-urls=" + EtcdURL, "--advertise-client-urls=" + EtcdURL, "--listen-peer-urls=http://127.0.0.1:2380", "--listen-metrics-urls=http://127.0.0.1:2381",
	}, args)...)
	Eventually(l.t, "etcd", func() bool {
		if etcd.Ended() {
			l.t.Fatalf("etcd ended:\n%s", etcd.Log())
		}
		status, _ := l.Get("127.0.0.1:2381", "/health")
		return status == http.StatusOK
	})
	return etcd
}

// BackUpEtcd takes a snapshot.
func (l *LAN) BackUpEtcd() {
	l.t.Helper()
	l.Etcdctl("snapshot save /run/snapshot")
}

// RestoreEtcd ends the running etcd, and starts another from that snapshot.
func (l *LAN) RestoreEtcd(running *Daemon) *Daemon {
	l.t.Helper()
	running.Kill()
	l.Sh("rm -r /var/lib/etcd")
	l.Etcdctl("snapshot restore /run/snapshot --data-dir /var/lib/etcd")
	return l.StartEtcd()
}

// Etcdctl runs etcdctl against that etcd. args is shell text.
func (l *LAN) Etcdctl(args string) string {
	l.t.Helper()
	return l.Sh("ETCDCTL_API=3 etcdctl --endpoints=%s --dial-timeout=%v --command-timeout=%[2]v %s", EtcdURL, Scaled(5*time.Second), args)
}

// EtcdKeys names a key, or those from Key to just before RangeEnd. Value is what to put.
type EtcdKeys struct {
	Key      []byte `json:"key"`
	RangeEnd []byte `json:"range_end,omitempty"`
	Value    []byte `json:"value,omitempty"`
}

// EtcdCall calls put, range or deleterange in etcd's JSON API, which costs far less than to start etcdctl.
func (l *LAN) EtcdCall(method string, keys EtcdKeys) string {
	l.t.Helper()
	request, _ := json.Marshal(keys) // Bytes always encode.
	status, body := l.request(http.MethodPost, strings.TrimPrefix(EtcdURL, "http://"), "/v3/kv/"+method, request)
	if status != http.StatusOK {
		l.t.Fatalf("etcd: %s %s: status %d: %s", method, keys.Key, status, body)
	}
	return body
}

// Configure stores the network's configuration where the agents look for it.
func (l *LAN) Configure(netConf string) {
	l.t.Helper()
	l.EtcdCall("put", EtcdKeys{Key: []byte("/coreos.com/network/config"), Value: []byte(netConf)})
}
