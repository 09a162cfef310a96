package data

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
)

const header = "length,width,count,label\n"

func rows() string {
	var text strings.Builder
	for i := range 60 {
		fmt.Fprintf(&text, "%.2f,%.1f,%d,%s\n", 4+float64(i)/8, float64(i%7)-2.5, 100*i, []string{"oak", "Zürich elm", "ash"}[i%3])
	}
	return text.String()
}

func write(t *testing.T, folder, name, content string) string {
	t.Helper()
	path := filepath.Join(folder, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func file(t *testing.T, content string) string { return write(t, t.TempDir(), "data", content) }

func gzipped(content string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(content))
	w.Close()
	return packed.String()
}

func load(t *testing.T, path string, opts Options) *Set {
	t.Helper()
	set, err := Load(path, opts)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func eachLine(text, format string) string {
	return regexp.MustCompile(`(?m)^(.+)$`).ReplaceAllString(text, format)
}

func TestSpreadsheetFormsReadAlike(t *testing.T) {
	clean := header + rows()
	swap := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(swap(",", "\t"))
	want := load(t, file(t, clean), Options{})
	for name, content := range map[string]string{
		"byte-order mark":       "\ufeff" + clean,
		"UTF-16":                utf16,
		"CRLF":                  swap("\n", "\r\n"),
		"CR":                    swap("\n", "\r"),
		"gzip":                  gzipped(clean),
		"tabs":                  swap(",", "\t"),
		"semicolons":            swap(",", ";"),
		"decimal commas":        swap(",", ";", ".", ","),
		"quoted decimal commas": eachLine(swap(",", `","`, ".", ","), `"$1"`),
		"padded quotes":         eachLine(swap(",", `" , "`), ` "$1" `),
		"padded":                swap(",", " , ", "\n", " \n"),
		"blank rows":            swap("ash\n", "ash\n\n,,,\n  \n"),
		"blank columns":         eachLine(clean, ",$1,,"),
		"title":                 "Trees, spring 2024\n\n" + clean,
		"title, padded":         "Trees;;;\n;;;\n" + swap(",", ";", ".", ","),
		"title and no header":   "Trees\n" + rows(),
		"separator line":        "sep=;\n" + swap(",", ";"),
		"no header":             rows(),
		"no header, semicolons": strings.NewReplacer(",", ";", ".", ",").Replace(rows()),
		"numbers as names":      "400,500,600,Label\n" + rows(),
		"row numbers":           "," + header + eachLine(rows(), "7,$1"),
		"label first":           regexp.MustCompile(`(?m)^(.*),(.*)$`).ReplaceAllString(swap("label", "LABEL"), "$2,$1"),
		"decomposed accent":     strings.Replace(clean, "ü", "u\u0308", 1),
	} {
		t.Run(name, func(t *testing.T) {
			if got := load(t, file(t, content), Options{}); got.Digest != want.Digest {
				t.Errorf("read as %+v, want %+v", got.Schema, want.Schema)
			}
		})
	}
}

func TestFaultyTablesAreNamed(t *testing.T) {
	lines := func(line string) string { return header + rows() + line + "\n" }
	for want, content := range map[string]string{
		`line 62, column 3 ("count"): "3 kg" is not`:        lines("1,2,3 kg,oak"),
		`line 62, column 3 ("count"): "1e300" is not`:       lines("1,2,1e300,oak"),
		`line 62, column 4 ("label"): the label is missing`: lines("1,2,3"),
		`line 62, column 5: "x" is outside`:                 lines("1,2,3,oak,x"),
		`line 62, column 3 ("count"): "1,234" and "4.00"`:   lines(`1,2,"1,234",oak`),
		`line 62: extraneous or missing "`:                  lines(`1,2,3,"oak`),
		`"Oak" (line 62) and "oak" (line 2)`:                lines("1,2,3,Oak"),
		"is not UTF-8":                                      lines("1,2,3,Z\xfcrich"),
		"line 1 has 3 cells, but line 2 has 4":              "1,2,3\n" + rows(),
		`only line 1 has the label "tree"`:                  "400,500,600,tree\n" + rows(),
		"line 1 has a label but no numbers":                 "a,b,c,oak\n" + rows(),
		"line 1 counts up from 0":                           "0,1,2,3\n" + rows(),
		`line 2, column 1 ("length"): "cm" is not`:          header + "cm,cm,n,\n" + rows(),
		`"1,234" may be a fraction`:                         strings.Repeat("\"1,234\",a\n\"2,000\",b\n", 9),
		`"1.234" may be a fraction`:                         strings.Repeat("1.234;a\n15;b\n", 9),
		"60 different labels":                               header + regexp.MustCompile(`(?m),(\d+),[^,]*$`).ReplaceAllString(rows(), ",1,tree $1 x"),
		"two classes or more":                               strings.Repeat("1,oak\n", 9),
		"too few to hold some out":                          header + "1,2,3,a\n1,2,3,b\n",
		"no rows of data":                                   header,
		"it is empty":                                       "",
		"it has one column":                                 "just\nwords\n",
		"not a CSV":                                         "\x7fELF\x02\x00\x00",
		"it is truncated":                                   gzipped(header + rows())[:200],
		"longer than the limit":                             gzipped(header+rows()) + strings.Repeat(gzipped(strings.Repeat("1", 1<<20)), 40),
	} {
		_, err := Load(file(t, content), Options{})
		wantError(t, err, want)
	}
}

func TestLabelColumnByNameOrNumber(t *testing.T) {
	path := file(t, "kind,x\n"+strings.Repeat("10,1\n9.0,2\n9,3\n-1,4\n", 5))
	for _, label := range []string{"Kind", "1"} {
		if got := load(t, path, Options{Label: label}).Schema.Classes; !slices.Equal(got, []string{"-1", "9.0", "10"}) {
			t.Errorf("label %s gives classes %q", label, got)
		}
	}
	_, err := Load(path, Options{Label: "sort"})
	wantError(t, err, `no column "sort": its columns are ["kind" "x"]`)
}

func TestIgnoredColumnsChangeNothing(t *testing.T) {
	want := load(t, file(t, header+rows()), Options{})
	for content, ignore := range map[string][]string{
		"id,length,width,count,tree,remark\n" + eachLine(rows(), "A7,$1,fine"): {"ID", "remark"},
		eachLine(rows(), "7,$1,8"): {"1", "6"},
	} {
		path := file(t, content)
		set := load(t, path, Options{Ignore: ignore})
		inputs, err := LoadInputs(path, set.Schema)
		if err != nil {
			t.Fatal(err)
		}
		first := make([]float32, 3)
		if inputs.Read(0, first); set.Digest != want.Digest || !slices.Equal(first, []float32{4, -2.5, 0}) {
			t.Errorf("ignoring %q gives %+v, and the first input %v", ignore, set.Schema, first)
		}
	}
}

func TestNotesSayWhatWasGuessed(t *testing.T) {
	set := load(t, file(t, "Trees\n,a,b,c,tree\n"+eachLine(rows()+"1,2,3,oka\n", "7,$1")), Options{})
	for _, want := range []string{"line 1 is above the table", "column 1 has no name", `last column, "tree"`, `tested: ["oka"]`} {
		if !strings.Contains(strings.Join(set.Notes, "\n"), want) {
			t.Errorf("%q is not among the notes %q", want, set.Notes)
		}
	}
}

func TestDigitsAreStandardizedFromTheTrainingPart(t *testing.T) {
	set := load(t, "", Options{})
	if got := slices.Sorted(slices.Values(slices.Concat(set.Train.rows, set.Test.rows))); len(slices.Compact(got)) != 1797 || set.Test.Len() != 355 {
		t.Fatalf("%d training and %d held-out samples do not cover the digits once", set.Train.Len(), set.Test.Len())
	}
	sample, sums, squares := make([]float32, 64), make([]float64, 64), make([]float64, 64)
	for i := range set.Train.Len() {
		set.Train.Read(i, sample)
		set.Schema.Standardize(sample)
		for j, value := range sample {
			sums[j] += float64(value) / float64(set.Train.Len())
			squares[j] += float64(value*value) / float64(set.Train.Len())
		}
	}
	for j := range sums {
		// Some corner pixels are always blank.
		if math.Abs(sums[j]) > 1e-5 || squares[j] != 0 && !(math.Abs(squares[j]-1) < 1e-5) {
			t.Errorf("pixel %d has mean %g and variance %g", j, sums[j], squares[j])
		}
	}
	if got := load(t, "", Options{Images: true}).Schema; !slices.Equal(got.Shape, []int{1, 8, 8}) || got.Check() != nil {
		t.Errorf("as images: %+v", got)
	}
}

func TestInputsAreMatchedToTheTrainingColumns(t *testing.T) {
	schema := load(t, file(t, header+rows()), Options{}).Schema
	for _, content := range []string{
		"name,Count,length,width\nfirst,3,1.5,2\n",
		header + "1.5,2,3,\n",
		"1.5,2,3\n",
		"1,5;2;3;oak\n",
	} {
		inputs, err := LoadInputs(file(t, content), schema)
		if err != nil {
			t.Fatal(err)
		}
		got := make([]float32, 3)
		inputs.Read(0, got)
		if diff := cmp.Diff([]float32{1.5, 2, 3}, got); diff != "" || inputs.Len() != 1 {
			t.Errorf("%q: %d samples, %s", content, inputs.Len(), diff)
		}
	}
	_, err := LoadInputs(file(t, "length,count,height\n1,2,3\n"), schema)
	wantError(t, err, `no column "width"`)
	_, err = LoadInputs(file(t, "1,2\n"), schema)
	wantError(t, err, "2 columns, but the model was trained on 3")
}

func TestText(t *testing.T) {
	plain := strings.Repeat("to be or\nnot to be\n", 10)
	for _, content := range []string{plain, gzipped(plain), "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n")} {
		text, err := LoadText(file(t, content))
		if err != nil {
			t.Fatal(err)
		}
		if string(text.Train) != plain[:171] || string(text.Test) != plain[170:] {
			t.Errorf("got %q and %q", text.Train, text.Test)
		}
	}
	for want, content := range map[string]string{"at least 32": "short", "byte 191 is zero": plain + "\x00"} {
		_, err := LoadText(file(t, content))
		wantError(t, err, want)
	}
}
