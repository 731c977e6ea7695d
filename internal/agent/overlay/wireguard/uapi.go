package wireguard

import (
	"encoding/hex"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	wg "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// controlDir is where the wg program looks for devices that are not the kernel's.
const controlDir = "/var/run/wireguard"

// serveControl lets `wg show` see the device. It returns nil if it cannot, which harms no traffic.
func serveControl(name string, device *wg.Device) net.Listener {
	// The library's ipc.UAPIOpen would change the whole process's umask for a moment.
	path := filepath.Join(controlDir, name+".sock")
	_ = os.MkdirAll(controlDir, 0o700)
	_ = os.Remove(path)
	listener, err := net.Listen("unix", path)
	if err == nil {
		if err = os.Chmod(path, 0o600); err != nil {
			_ = listener.Close()
		}
	}
	if err != nil {
		slog.Info("`wg show` will not see the device", "device", name, "error", err)
		return nil
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go device.IpcHandle(client)
		}
	}()
	return listener
}

// encodeConfig writes the fields that this package sets, in WireGuard's cross-platform protocol.
func encodeConfig(config wgtypes.Config) string {
	var text strings.Builder
	if config.PrivateKey != nil {
		fmt.Fprintf(&text, "private_key=%x\n", config.PrivateKey[:])
	}
	if config.ListenPort != nil {
		fmt.Fprintf(&text, "listen_port=%d\n", *config.ListenPort)
	}
	for _, peer := range config.Peers {
		fmt.Fprintf(&text, "public_key=%x\n", peer.PublicKey[:])
		if peer.Remove {
			text.WriteString("remove=true\n")
		}
		if peer.PresharedKey != nil {
			fmt.Fprintf(&text, "preshared_key=%x\n", peer.PresharedKey[:])
		}
		if peer.Endpoint != nil {
			fmt.Fprintf(&text, "endpoint=%s\n", peer.Endpoint)
		}
		if peer.PersistentKeepaliveInterval != nil {
			fmt.Fprintf(&text, "persistent_keepalive_interval=%d\n", *peer.PersistentKeepaliveInterval/time.Second)
		}
		if peer.ReplaceAllowedIPs {
			text.WriteString("replace_allowed_ips=true\n")
		}
		for _, allowed := range peer.AllowedIPs {
			fmt.Fprintf(&text, "allowed_ip=%s\n", &allowed)
		}
	}
	return text.String()
}

// decodeDevice reads the fields that this package needs. Its errors quote no value, since some are secret.
func decodeDevice(text string) (*wgtypes.Device, error) {
	device, peer := new(wgtypes.Device), new(wgtypes.Peer)
	for line := range strings.Lines(text) {
		var err error
		switch field, value, _ := strings.Cut(strings.TrimSpace(line), "="); field {
		case "private_key":
			device.PrivateKey, err = decodeKey(value)
			device.PublicKey = device.PrivateKey.PublicKey()
		case "listen_port":
			device.ListenPort, err = strconv.Atoi(value)
		case "public_key":
			device.Peers = append(device.Peers, wgtypes.Peer{})
			peer = &device.Peers[len(device.Peers)-1]
			peer.PublicKey, err = decodeKey(value)
		default:
			err = decodePeerField(peer, field, value)
		}
		if err != nil {
			field, _, _ := strings.Cut(line, "=")
			return nil, fmt.Errorf("wireguard-go gave a %.32s that cannot be read", field)
		}
	}
	return device, nil
}

func decodePeerField(peer *wgtypes.Peer, field, value string) (err error) {
	var seconds int64
	switch field {
	case "preshared_key":
		peer.PresharedKey, err = decodeKey(value)
	case "endpoint":
		var endpoint netip.AddrPort
		endpoint, err = netip.ParseAddrPort(value)
		peer.Endpoint = net.UDPAddrFromAddrPort(endpoint)
	case "allowed_ip":
		var allowed netip.Prefix
		allowed, err = netip.ParsePrefix(value)
		peer.AllowedIPs = append(peer.AllowedIPs, *kernel.IPNet(allowed))
	case "persistent_keepalive_interval":
		seconds, err = strconv.ParseInt(value, 10, 64)
		peer.PersistentKeepaliveInterval = time.Duration(seconds) * time.Second
	case "last_handshake_time_sec":
		if seconds, err = strconv.ParseInt(value, 10, 64); seconds != 0 {
			peer.LastHandshakeTime = time.Unix(seconds, 0)
		}
	}
	return err
}

func decodeKey(text string) (wgtypes.Key, error) {
	bytes, err := hex.DecodeString(text)
	if err != nil {
		return wgtypes.Key{}, err
	}
	return wgtypes.NewKey(bytes)
}
