# A small model-written task for lm_eval_parity.py. It compares two engines; it does not rank models.
# The first choice is the right one.
questions:
  - {context: "The capital of Japan is", choices: [Tokyo, Kyoto, Seoul]}
  - {context: "Water freezes at zero degrees", choices: [Celsius, Fahrenheit, of latitude]}
  - {context: "The number of legs on a spider is", choices: [eight, six, four]}
  - {context: "Seven times eight equals", choices: ["56", "54", "64"]}
  - {context: "The planet closest to the Sun is", choices: [Mercury, Venus, Mars]}
  - {context: "The French word for summer is", choices: [été, hiver, Frühling]}
  - {context: "In Python, a function is defined with the keyword", choices: [def, func, fn]}
  - {context: "Pride and Prejudice was written by", choices: [Jane Austen, Mary Shelley, Homer]}
  - {context: "The opposite of ancient is", choices: [modern, old, heavy]}
  - {context: "The chemical symbol for tin is", choices: [Sn, Ti, Tn]}
  - {context: "The capital of Australia is", choices: [Canberra, Sydney, Melbourne]}
  - {context: "Written in kanji, the word for mountain is", choices: [山, 川, 火]}
passages:
  - The ferry left at dawn, and by noon the island was a grey line behind the rain.
  - "def area(radius):\n    return 3.14159 * radius ** 2\n"
  - Zoë paid €4.50 for a café crème in Zürich 🙂, then wrote 東京 on a postcard.
