package environ

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/rs/zerolog"
)

// Logger returns the library's default logger, which writes to standard error.
// With an error it is the logger of the default level.
func Logger(getenv func(string) string) (zerolog.Logger, error) {
	name := cmp.Or(getenv("DDP_LOG_LEVEL"), "warn")
	level, err := zerolog.ParseLevel(name)
	if err != nil {
		level, err = zerolog.WarnLevel, fmt.Errorf("DDP_LOG_LEVEL is %q; it must be debug, info, warn, error or disabled", name)
	}
	console := zerolog.ConsoleWriter{Out: os.Stderr, NoColor: true, TimeFormat: time.TimeOnly}
	return zerolog.New(console).Level(level).With().Timestamp().Logger(), err
}

// Duration reads a variable that holds a length of time.
func Duration(getenv func(string) string, name string, otherwise time.Duration) (time.Duration, error) {
	text := getenv(name)
	if text == "" {
		return otherwise, nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return 0, fmt.Errorf("%s is %q; it must be a positive duration, such as 30s or 10m", name, text)
	}
	return duration, nil
}

// Switch reads a variable that turns something on or off.
func Switch(getenv func(string) string, name string, otherwise bool) (bool, error) {
	switch text := getenv(name); strings.ToLower(text) {
	case "":
		return otherwise, nil
	case "on", "true", "yes", "1":
		return true, nil
	case "off", "false", "no", "0":
		return false, nil
	default:
		return otherwise, fmt.Errorf("%s is %q; it must be on or off", name, text)
	}
}

// PretendedHosts is the variable in which ddptest names a host for each rank, with commas between.
const PretendedHosts = "LOCKSTEP_DDPTEST_HOSTS"

// PretendedHost returns the host that a test has put rank on, if any.
func PretendedHost(getenv func(string) string, rank int) string {
	hosts := strings.Split(getenv(PretendedHosts), ",")
	if rank < 0 || rank >= len(hosts) {
		return ""
	}
	return hosts[rank]
}
