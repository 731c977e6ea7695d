package ipam

import (
	"context"
	"math/rand/v2"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// retry repeats a read and its conditional write for as long as somebody else writes between the two.
func retry(ctx context.Context, attempt func() error) error {
	const tries, longestPause = 100, 100 * time.Millisecond
	for try := 1; ; try++ {
		err := attempt()
		if !lostRace(err) || try == tries || ctx.Err() != nil {
			return err
		} else if try > 2 {
			time.Sleep(rand.N(min(time.Duration(try)*2*time.Millisecond, longestPause)))
		}
	}
}

func lostRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)
}
