package nft

import (
	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/policy"
)

// TrialPrefix comes before the direction in the log's prefix and the chain's name, for a packet that only a trial denies.
const TrialPrefix = "trial_"

// trialHooks returns the base chains that judge a direction's connections a second time, with the policies on trial. They come
// after the enforcing chains, so they see only what those have allowed. A node with no trial does not have them.
func trialHooks(settings policy.Settings, d policy.Direction) *object {
	s := side{direction: d, trial: true}
	return fixedObject(s.reason(), settings, func(f *fixedRules) {
		f.hooked(named("forward_"+s.reason()), nftables.ChainHookForward, hookPriority+2, f.dispatch(s)...)
		f.hooked(named("output_"+s.reason()), nftables.ChainHookOutput, hookPriority+2, f.dispatch(s, f.fromHost())...)
		if d == policy.Egress {
			f.hooked(named("input_"+s.reason()), nftables.ChainHookInput, afterIPVS+1, f.dispatch(s)...)
		}
	})
}
