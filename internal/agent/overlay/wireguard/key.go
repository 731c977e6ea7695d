package wireguard

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/cleatnet/cleat/internal/host/install"
)

const keyMode = 0o400

// KeyFile returns the path of the node's private key.
func KeyFile() string { return cmp.Or(os.Getenv("WIREGUARD_KEY_FILE"), "/run/flannel/wgkey") }

// ensureKey returns the key in the file. If there is none, it saves fallback there, or a new key if fallback is zero.
func ensureKey(path string, fallback wgtypes.Key) (key wgtypes.Key, saved bool, err error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return key, false, fmt.Errorf("read the WireGuard key: %w", err)
	}
	if text := strings.TrimSpace(string(data)); text != "" {
		if key, err = wgtypes.ParseKey(text); err != nil || key == (wgtypes.Key{}) {
			return key, false, fmt.Errorf("%s does not hold a WireGuard key, which is 32 bytes in base64; delete it to get a new one", path)
		}
		return key, false, nil
	}
	if key = fallback; key == (wgtypes.Key{}) {
		if key, err = wgtypes.GeneratePrivateKey(); err != nil {
			return key, false, fmt.Errorf("make a WireGuard key: %w", err)
		}
	}
	if _, err := install.WriteFile(path, []byte(key.String()), keyMode); err != nil {
		return key, false, fmt.Errorf("save the WireGuard key: %w; set WIREGUARD_KEY_FILE to a path that can be written", err)
	}
	return key, true, nil
}

// protectKey makes an existing key file unreadable for other users. A file on a read-only mount is used as it is.
func protectKey(path string) {
	if info, err := os.Stat(path); err == nil && info.Mode().Perm() != keyMode {
		if err := os.Chmod(path, keyMode); err != nil && info.Mode().Perm()&0o077 != 0 {
			slog.Warn("other users can read the WireGuard key; give it the mode 0400", "error", err)
		}
	}
}
