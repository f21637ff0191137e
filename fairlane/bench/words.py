"""Common English words, each of which is one token, after a space, in the usual vocabularies."""

import random

_TEXT = """
about above across act add after again age air all also always animal answer area arm art ask baby back ball bank base
bear bed before begin best better big bird black blue board boat body book both box boy bread break bring build call
car care carry case cat cause change check child city class clean clear close cold color come common cook corn cost
country course cover cross cup cut dark day deep dog door down draw dream drink drive dry early earth east easy eat
edge end enough even event eye face fact fall family far farm fast father feel field fill find fine fire first fish
floor fly follow food foot force forest form free fresh friend front fruit full game garden girl give glass gold good
grass great green ground group grow hair half hand happy hard head hear heart heat heavy help high hill hold home hope
horse hot hour house ice idea iron island job join keep key kind king know lake land large last late lead learn leave
left letter level life light line list listen little live long look love low machine make man map mark market mean
meet metal middle milk mind minute money month moon morning mother mountain move music name near need never new next
night north note number ocean office oil old open order page paper park part party pass past pay people picture piece
place plain plan plant play point power press pull question quick quiet rain reach read ready real red rest rich right
ring river road rock room round rule run safe salt same sand school sea season second seed sense serve shape ship shop
short show side sign simple size skin sky sleep slow small snow soft soil song sound south space speak speed spring
stand star start state stay step still stone stop store story street strong study sugar summer sun table take talk
team test thing think time top town track train travel tree true turn under unit use voice walk wall warm watch water
wave way week west wheel white whole wide wild wind window winter wood word work world write year yellow young
"""

WORDS = _TEXT.split()


def some_words(rng: random.Random, count: int) -> str:
    return "".join(" " + word for word in rng.choices(WORDS, k=count))
