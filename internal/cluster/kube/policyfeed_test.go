package kube

import (
	"math/rand/v2"
	"strconv"
	"testing"
)

// Two keys change in turn. A slow watch and direct reads, which may be stale by the time that they count, bring the news.
func TestNeitherWatchNorReadGoesBack(t *testing.T) {
	meta := func(version int) Meta { return Meta{ResourceVersion: strconv.Itoa(version)} }
	keys := []string{"even", "odd"}
	for seed := range uint64(200) {
		dice, p := rand.New(rand.NewPCG(seed, 0)), progress{ahead: map[string]uint64{}}
		known := map[string]int{}
		offer := func(version int, take func(string, Meta) bool) {
			key := keys[version%2]
			if taken := take(key, meta(version)); taken != (version > known[key]) {
				t.Fatalf("seed %d: version %d after %d: taken = %t", seed, version, known[key], taken)
			}
			known[key] = max(known[key], version)
		}
		const last = 30
		for version := 1; version <= last; version++ {
			for range dice.IntN(3) {
				offer(1+dice.IntN(last), p.overtakes)
			}
			offer(version, p.heeds)
		}
		if len(p.ahead) > 0 {
			t.Fatalf("seed %d: the watch has caught up, and %v is still kept", seed, p.ahead)
		}
	}
}
