//go:build vm

package policy

import "testing"

func TestModelJudgeAndKernelAgreeOnIPVlan(t *testing.T) {
	newSecondaryLab(t, "ipvlan").agree(4)
}
