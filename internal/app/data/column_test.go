package data

import (
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// tableOf makes 200 rows of the named column, a measurement and a label.
func tableOf(name string, cell func(row int) string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s,size,label\n", name)
	for row := range 200 {
		fmt.Fprintf(&text, "%q,%.1f,%c\n", cell(row), float64(row%17)/2, 'a'+row%2)
	}
	return text.String()
}

func cycle(cells ...string) func(int) string {
	return func(row int) string { return cells[row%len(cells)] }
}

func TestEachKindOfColumnIsRecognised(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	order := random.Perm(200)
	for name, c := range map[string]struct {
		cell func(int) string
		want kind
	}{
		"flower":      {func(i int) string { return fmt.Sprint(i + 1) }, identifier},
		"shuffled":    {func(i int) string { return fmt.Sprint(1_000_000_000 + order[i]) }, identifier},
		"repeated":    {func(i int) string { return fmt.Sprint(i % 198) }, identifier},
		"PassengerId": {func(int) string { return fmt.Sprint(random.IntN(1e9)) }, identifier},
		"paid":        {func(int) string { return fmt.Sprint(random.IntN(1e9)) }, numeric},
		"sorted":      {func(i int) string { return fmt.Sprint(i * i) }, numeric},
		"age":         {func(int) string { return fmt.Sprint(random.IntN(200)) }, numeric},
		"gaps":        {cycle("1.5", "", "NA", "?", "2", "-", "None", "#N/A", "nan"), numeric},
		"sign":        {cycle("-", "+"), "category, one of 2"},
		"alone":       {cycle("True", "FALSE", "TRUE", "false", ""), "category, one of 2"},
		"letter":      {cycle("a", "A", "b"), "category, one of 3"},
		"doors":       {cycle("2", "3", "4", "4.0", "5more"), "category, one of 4"},
		"name":        {func(i int) string { return fmt.Sprint("car no. ", i%150) }, freeText},
		"ticket":      {func(i int) string { return cycle("", "", "PC ")(i) + fmt.Sprint(7*i) }, freeText},
		"nothing":     {cycle("", "NA"), blank},
	} {
		if got := load(t, file(t, tableOf(name, c.cell)), Options{}).Uses[0].As; got != string(c.want) {
			t.Errorf("%s is used as %q, want %q", name, got, c.want)
		}
	}
	numbered := file(t, tableOf("id", func(i int) string { return fmt.Sprint(i) }))
	for _, opts := range []Options{{Keep: []string{"id"}}, {Verbatim: true}} {
		if got := load(t, numbered, opts).Schema.Columns; !slices.Equal(got, []string{"id", "size"}) {
			t.Errorf("%+v keeps %q", opts, got)
		}
	}
}

func TestOneMessageListsEveryFaultyColumn(t *testing.T) {
	text := "weight,price,rooms,label\n"
	for i := range 100 {
		text += fmt.Sprintf("%d.5,\"$%d,000\",%d,%s\n", i, i+1, i%3, cycle("oak", "elm")(i))
	}
	_, err := Load(file(t, text+"heavy,,2,NA\n3,,two,\n"), Options{})
	for _, want := range []string{
		`line 102, column 1 ("weight"): "heavy" is not`, `line 2, column 2 ("price"): "$1,000" is not a number (nor are 99`,
		`line 103, column 3 ("rooms"): "two"`, `column 4 ("label"): the label is missing (""), in 2 of`,
	} {
		wantError(t, err, want)
	}
}

func TestTheTaskFollowsTheLabels(t *testing.T) {
	labelled := func(label func(int) string) string {
		text := "x,label\n"
		for row := range 300 {
			text += fmt.Sprintf("%d.5,%s\n", row%7, label(row))
		}
		return file(t, text)
	}
	number := func(of func(int) float64) func(int) string { return func(i int) string { return fmt.Sprint(of(i)) } }
	prices := number(func(i int) float64 { return float64(i % 40 * 500) })
	for name, c := range map[string]struct {
		label       func(int) string
		given, want Task
	}{
		"grades":            {cycle("3", "4", "5", "6", "7", "8", "9"), "", Classification},
		"codes":             {number(func(i int) float64 { return float64(i % 47) }), "", Classification},
		"regions":           {cycle("NA", "EU", "AS"), "", Classification},
		"prices":            {prices, "", Regression},
		"lengths":           {number(func(i int) float64 { return float64(i%9) / 4 }), "", Regression},
		"counts":            {number(func(i int) float64 { return math.Floor(math.Sqrt(float64(3 * i))) }), "", Regression},
		"prices, overruled": {prices, Classification, Classification},
		"grades, overruled": {cycle("3", "4", "5"), Regression, Regression},
	} {
		if schema := load(t, labelled(c.label), Options{Task: c.given}).Schema; schema.Task() != c.want || schema.Check() != nil {
			t.Errorf("%s give %s, want %s", name, schema.Task(), c.want)
		}
	}
	for word, want := range map[string]string{"ask": `"ask" is not a number`, "NA": "label is missing", "-": "label is missing"} {
		_, err := Load(labelled(func(i int) string { return map[bool]string{true: word, false: prices(i)}[i == 99] }), Options{})
		wantError(t, err, want)
	}
	_, err := Load(labelled(cycle("oak", "elm")), Options{Task: Regression})
	wantError(t, err, "is not a number")
}

func birds() (header, rows string) {
	for i := range 90 {
		rows += fmt.Sprintf("%s,%s,%s,%s\n", cycle("tern", "gull", "skua")(i), cycle("", "3.5", "4.25", "NA", "6", "7.5", "2")(i),
			cycle("True", "False")(i), cycle("", "Île Verte", "", "north, far", "", "", "")(i))
	}
	return "label,wing,ringed,site\n", strings.ReplaceAll(rows, "north, far", `"north, far"`)
}

func TestCategoriesAndGapsReadAlikeInEverySpelling(t *testing.T) {
	header, rows := birds()
	swap := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(header + rows) }
	want := load(t, file(t, header+rows), Options{})
	for name, content := range map[string]string{
		"no header":      rows,
		"semicolons":     swap("north, far", "north, far", ",", ";", ".", ","),
		"title":          "Birds,,,\n,,,\n" + header + rows,
		"capitals":       swap("True", "TRUE", "False", "FALSE"),
		"other marks":    swap("NA", "?", ",\n", ",#N/A\n"),
		"rows end early": swap(",\n", "\n"),
		"decomposed":     swap("Î", "I\u0302"),
		"row numbers":    "," + header + eachLine(rows, "7,$1"),
	} {
		if got := load(t, file(t, content), Options{Label: "1"}); got.Digest != want.Digest || !cmp.Equal(got.Schema.Categories, want.Schema.Categories) {
			t.Errorf("%s: read as %+v, want %+v", name, got.Schema, want.Schema)
		}
	}
	for want, content := range map[string]string{
		"is not UTF-8":             swap("Î", "\xce"),
		`line 92 has only "By me"`: header + rows + "By me,,,\n",
		`line 2 has only "Spring"`: header + "Spring\n" + rows,
	} {
		_, err := Load(file(t, content), Options{})
		wantError(t, err, want)
	}
}

func TestATableOfWordsNeedsNoHeader(t *testing.T) {
	var rows string
	for i := range 60 {
		rows += fmt.Sprintf("%s,%s,%s\n", cycle("red", "blue")(i), cycle("low", "high", "mid")(i), cycle("yes", "no", "no", "yes")(i))
	}
	named, bare := load(t, file(t, "colour,level,sold\n"+rows), Options{}), load(t, file(t, rows), Options{})
	if named.Digest != bare.Digest || bare.Train.Len()+bare.Test.Len() != 60 {
		t.Errorf("with a header %+v, and without %+v", named.Schema, bare.Schema)
	}
	for _, schema := range []Schema{named.Schema, bare.Schema} {
		if inputs, err := LoadInputs(file(t, "red,low\nblue,mid\n"), schema); err != nil || inputs.Len() != 2 {
			t.Errorf("two rows to predict for give %+v, %v", inputs, err)
		}
	}
}

func TestGapsAndNewCategoriesTakeTheTrainingMean(t *testing.T) {
	header, rows := birds()
	set := load(t, file(t, header+rows), Options{})
	var sum, count float64
	sample := make([]float32, 5)
	for i := range set.Train.Len() {
		if set.Train.Read(i, sample); !isNaN(sample[0]) {
			sum, count = sum+float64(sample[0]), count+1
		}
	}
	schema := set.Schema
	if math.Abs(sum/count-float64(schema.Mean[0])) > 1e-6 {
		t.Errorf("the mean is %v, want %v", schema.Mean[0], sum/count)
	}
	inputs, err := LoadInputs(file(t, "site,ringed,wing\nMars,TRUE,?\n"), schema)
	if err != nil {
		t.Fatal(err)
	}
	inputs.Read(0, sample)
	schema.Standardize(sample)
	if diff := cmp.Diff([]float32{0, -schema.Mean[1], 1 - schema.Mean[2], 0, 0}, sample); diff != "" {
		t.Error(diff)
	}
	if notes := strings.Join(inputs.Notes, "\n"); !regexp.MustCompile(`1 missing.*"wing".*\n1 cells with a category not seen.*"site"`).MatchString(notes) {
		t.Errorf("the notes are %q", notes)
	}
	_, err = LoadInputs(file(t, "site,ringed,wing\nMars,TRUE,long\n"), schema)
	wantError(t, err, `"long" is not a number`)
}

func TestBlankRowsAmongInputsAreCounted(t *testing.T) {
	schema := load(t, file(t, header+rows()), Options{}).Schema
	inputs, err := LoadInputs(file(t, ",,\n1,2,3\n,,\nNA,,\n,,\n"), schema)
	if err != nil || inputs.Len() != 2 || !strings.Contains(strings.Join(inputs.Notes, "\n"), "1 rows are blank") {
		t.Errorf("got %+v, %v", inputs, err)
	}
}

func TestAnAmbiguousLayoutIsRefused(t *testing.T) {
	schema := load(t, file(t, eachLine(rows(), "7,$1")), Options{Ignore: []string{"1"}}).Schema
	for content, want := range map[string]string{"7,1.5,2,3\n": "ambiguous", "7,1.5,,3,\n": "blank column"} {
		_, err := LoadInputs(file(t, content), schema)
		wantError(t, err, want)
	}
	inputs, err := LoadInputs(file(t, "1.5,,3\n"), schema)
	if err != nil {
		t.Fatal(err)
	}
	got := make([]float32, 3)
	if inputs.Read(0, got); got[0] != 1.5 || !isNaN(got[1]) || got[2] != 3 {
		t.Errorf("a row with a gap is read as %v", got)
	}
}
